"""The CUDA source of a choice. It holds no size, so that one compiled object serves every shape."""

import hashlib
from functools import cache
from typing import Any

import jinja2

from tunespace.api import cuda
from tunespace_cutlass.choice import Choice
from tunespace_cutlass.gemm import is_by_rows

_ELEMENTS = {**cuda.STORAGE, "float16": "cutlass::half_t", "bfloat16": "cutlass::bfloat16_t"}
_MOST_MASKED_TAPS = 32  # the optimised iterators keep a bit for each row and each column of the filter
_PLACEHOLDER = "KERNEL_NAME"


@cache
def _templates() -> jinja2.Environment:
    options: dict[str, Any] = {"trim_blocks": True, "lstrip_blocks": True, "keep_trailing_newline": True}
    loader = jinja2.PackageLoader("tunespace_cutlass", "cuda")
    return jinja2.Environment(loader=loader, undefined=jinja2.StrictUndefined, **options)


def source_of(choice: Choice) -> tuple[str, str]:
    """The name of its C function, which is a hash of the rest, and the text."""
    problem, window = choice.problem, choice.problem.window
    algorithm = "kFixedChannels" if choice.has_fixed_channels else "kOptimized"
    if window is not None and max(window.sizes[5:7]) > _MOST_MASKED_TAPS and not choice.has_fixed_channels:
        algorithm = "kAnalytic"
    file = "convolution" if window else "collective_gemm" if choice.math.sm == 90 else "gemm"
    text = (
        _templates()
        .get_template(f"{file}.cu.j2")
        .render(
            name=_PLACEHOLDER,
            choice=choice,
            math=choice.math,
            tile=choice.tile,
            epilogue=choice.epilogue,
            operator=problem.operator,
            algorithm=algorithm,
            elements=[_ELEMENTS[x] for x in (problem.a.dtype, problem.b.dtype, choice.out_type, problem.sum_type)],
            # B is K x N to CUTLASS, so one whose rows run along K is by columns.
            layouts=(
                "RowMajor" if is_by_rows(problem.a) else "ColumnMajor",
                "ColumnMajor" if is_by_rows(problem.b) else "RowMajor",
            ),
            value_type=cuda.value_type(choice.out_type),
            helpers=cuda.HELPERS,
        )
    )
    name = f"cutlass_{problem.operator}_{hashlib.sha256(text.encode()).hexdigest()[:16]}"
    return name, text.replace(_PLACEHOLDER, name)
