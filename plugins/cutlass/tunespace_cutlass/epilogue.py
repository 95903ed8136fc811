"""The function's own epilogue inside CUTLASS's, which can read one further tensor: its source."""

from dataclasses import dataclass

import tvm_ffi
from tvm import tirx
from tvm.ir import Var

from tunespace.api import cuda, ir
from tunespace_cutlass.problem import Problem, Tensor


@dataclass(frozen=True, eq=False)
class Epilogue:
    value: str
    """C++, in terms of `total` and `source`."""
    source: Tensor | None = None
    """A row that is broadcast, such as a bias, or a tensor like the output, such as a residual."""
    is_plain: bool = False
    """It only converts the sum to the output's type."""

    @property
    def is_row(self) -> bool:
        return self.source is not None and not any((self.source.strides or ())[:-1])


RAW_SUMS = Epilogue("total", is_plain=True)


def fused_epilogue(problem: Problem) -> Epilogue | None:
    """None if CUTLASS cannot finish the result itself. A second kernel then does, from the raw sums."""
    out, total = problem.out, Var("total", problem.sum_type)
    value = ir.substitute(
        [problem.fused.epilogue], {problem.fused.total: total.astype(ir.dtype_of(problem.fused.total))}
    )[0]
    loads = ir.loads(value)
    if not _is_like_output(out, problem) or out.dtype not in cuda.STORAGE or ir.bytes_of(out.dtype) > 4:
        return None
    if (
        out.dtype == "bool"
        or out.dtype.startswith("float8")
        or any(not tvm_ffi.structural_equal(x, loads[0]) for x in loads)
    ):
        return None
    source = Tensor(loads[0].source, list(loads[0].indices), out.dimensions) if loads else None
    if source is not None:
        is_row = source.strides == (*[0] * (len(out.shape) - 1), 1)
        if source.dtype != out.dtype or not (is_row or _is_like_output(source, problem)):
            return None
    try:
        text = cuda.expression(value, {total: "total"}, lambda _: "source")
    except (cuda.Unsupported, KeyError):  # a scalar parameter, or an axis
        return None
    bare = value.value if isinstance(value, tirx.Cast) else value
    return Epilogue(text, source, bare.same_as(total) and (ir.is_float(out.dtype) or bare is value))


def _is_like_output(tensor: Tensor, problem: Problem) -> bool:
    if problem.window is not None:
        return tensor.is_compact
    return tensor.strides is not None and tensor.strides[2] == 1 and min(tensor.strides) >= 0
