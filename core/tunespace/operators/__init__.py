"""The operators that every installation can name in a workload spec. They are the plugin `operators`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tunespace.api import Operator, hookimpl
from tunespace.operators import definitions
from tunespace.operators.quantized import weight_inputs

TUNESPACE_API = 1

_PRODUCT, _CONVOLUTION = "MxNxK", "NxHxWxCxKxRxS"
_OPERATORS = (
    ("matmul", _PRODUCT, definitions.matmul, "gemm"),
    ("dense", _PRODUCT, definitions.dense, "linear"),
    ("gemv", "NxK", definitions.gemv),
    ("batch_matmul", "BxMxNxK", definitions.batch_matmul, "bmm"),
    ("conv2d", _CONVOLUTION, definitions.conv2d, "conv"),
    ("conv2d_transpose", _CONVOLUTION, definitions.conv2d_transpose, "conv2d_dgrad"),
    ("conv2d_wgrad", _CONVOLUTION, definitions.conv2d_wgrad),
    ("softmax", "MxN", definitions.softmax),
    ("rms_norm", "MxN", definitions.rms_norm),
    ("layer_norm", "MxN", definitions.layer_norm),
    ("sum", "MxN", definitions.row_sum),
    ("transpose", "MxN", definitions.transpose),
)


def _operator(name: str, size_names: str, definition: definitions.Definition, *other_names: str) -> Operator:
    @dataclass(frozen=True)
    class Defined(Operator):
        sizes, aliases = size_names, other_names
        make = staticmethod(definition)

        def constant_inputs(self, **options: Any) -> Sequence[int]:
            return weight_inputs(options["weights"]) if "weights" in options else ()

    return Defined(name)


@hookimpl
def tunespace_operators() -> list[Operator]:
    return [_operator(*entry) for entry in _OPERATORS]
