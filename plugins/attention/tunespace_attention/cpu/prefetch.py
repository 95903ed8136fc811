"""Asking for memory before it is needed. A task would otherwise wait for its queries, and again for its output."""

import tvm.tirx.script.builder as T
from tvm import tirx

from tunespace.kit import Axis, ir
from tunespace_attention.cpu.task import Place, flat, offset_in
from tunespace_attention.cpu.vectors import element, pieces
from tunespace_attention.problem import Tensor

_LINE_BYTES = 64


def prefetch(tensor: Tensor, place: Place, axis: Axis) -> None:
    """Bring the elements along an axis into the L2 cache, if they are contiguous."""
    if tensor.layout[axis] != 1:
        return
    for_reading, into_l2, as_data = 0, 2, 1
    buffer, per_line = flat(tensor), _LINE_BYTES // ir.bytes_of(tensor.dtype)
    with T.serial(pieces(axis.extent, per_line)) as line:
        address = tirx.address_of(element(buffer, offset_in(tensor, place) + line * per_line))
        T.evaluate(tirx.call_llvm_intrin("void", "llvm.prefetch", address, for_reading, into_l2, as_data))
