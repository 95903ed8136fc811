"""The function's own epilogue inside CUTLASS's, which can read one further tensor: its source."""

from dataclasses import dataclass

from tvm import tirx
from tvm.ir import Var
from tvm_ffi import structural_equal

from tunespace.kit import View, cuda, ir
from tunespace_cutlass.problem import Operation, Tensor
from tunespace_cutlass.product import is_by_rows


@dataclass(frozen=True, eq=False)
class Epilogue:
    value: str
    """The C++ expression, in terms of `total` and `source`."""
    source: Tensor | None = None
    """A row that is broadcast, such as a bias, or a tensor like the output, such as a residual."""
    is_plain: bool = False
    """If true, the epilogue only converts the sum to the output's type."""

    @property
    def is_row(self) -> bool:
        return self.source is not None and not any(self.source.strides[:-1])


RAW_SUMS = Epilogue("total", is_plain=True)


def fused_epilogue(operation: Operation) -> Epilogue | None:
    """The epilogue for CUTLASS to apply, or None if it cannot. A second kernel then applies it to the raw sums."""
    out, total = operation.out, Var("total", operation.sum_type)
    (value,) = ir.substitute_cast([operation.gemm.epilogue], {operation.gemm.total: total})
    loads = ir.loads(value)
    if not _is_like_output(out, operation) or out.dtype not in cuda.STORAGE or ir.bytes_of(out.dtype) > 4:
        return None
    if out.dtype.startswith(("bool", "float8")) or not all(structural_equal(load, loads[0]) for load in loads):
        return None
    source = Tensor(View(loads[0].source, tuple(loads[0].indices), out.view.axes), out.dimensions) if loads else None
    if source is not None:
        is_row = source.strides == (*[0] * (len(out.shape) - 1), 1)
        if source.dtype != out.dtype or not (is_row or _is_like_output(source, operation)):
            return None
    try:
        text = cuda.expression(value, {total: "total"}, lambda _: "source")
    except (cuda.Unsupported, KeyError):  # a scalar parameter, or an axis
        return None
    bare = value.value if isinstance(value, tirx.Cast) else value
    return Epilogue(text, source, bare.same_as(total) and (ir.is_float(out.dtype) or bare is value))


def _is_like_output(tensor: Tensor, operation: Operation) -> bool:
    if operation.conv is not None:
        return tensor.is_compact
    return is_by_rows(tensor) and min(tensor.strides) >= 0
