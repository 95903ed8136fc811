"""The limits on the tensors that a kernel keeps in memory."""

from collections.abc import Sequence
from math import prod

from tvm import s_tir, tirx
from tvm.ir import Var

from tunespace.kit import ir

MAX_ELEMENTS = 2**31 - 1
"""The most elements in one tensor, because kernels index with 32 bits."""

MAX_BYTES = 64 << 30
"""The most bytes in all the tensors of a function."""


def elements_in(buffer: Var) -> int:
    """The number of elements in a buffer. A symbolic size counts as 1."""
    return prod(ir.constant(size) or 1 for size in buffer.shape)


def bytes_in(buffers: Sequence[Var]) -> int:
    return sum(elements_in(buffer) * ir.bytes_of(ir.dtype_of(buffer)) for buffer in buffers)


def tensors_of(func: tirx.PrimFunc) -> list[Var]:
    """The function's tensor parameters, and then its intermediate buffers."""
    intermediates = func.body.block.alloc_buffers if isinstance(func.body, s_tir.SBlockRealize) else ()
    return [*filter(ir.is_buffer, func.params), *intermediates]


def exceeded_elements(buffers: Sequence[Var]) -> str | None:
    """Describe the first buffer that has too many elements, or return None if there is none."""
    for buffer in buffers:
        if (elements := elements_in(buffer)) > MAX_ELEMENTS:
            return f"{buffer.name} has {elements} elements; the range is 1 to {MAX_ELEMENTS}"
    return None


def exceeded_limit(buffers: Sequence[Var]) -> str | None:
    """Describe the limit that the buffers exceed, or return None if they are within the limits."""
    excess = exceeded_elements(buffers)
    if excess is None and (size := bytes_in(buffers)) > MAX_BYTES:
        return f"its tensors take {size >> 30} GiB; the limit is {MAX_BYTES >> 30}"
    return excess


def too_large_to_schedule(func: tirx.PrimFunc) -> str | None:
    """Why no schedule can compute `func`, or None if its size is no obstacle."""
    if (excess := exceeded_limit(tensors_of(func))) is None:
        return None
    return f"is too large for a schedule, which stores its intermediate tensors ({excess}); it needs a kernel rule"
