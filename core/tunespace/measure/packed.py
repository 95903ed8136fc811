"""The values to check with for integers that stand for bits: packed codes, counts of a shift, and exponents."""

from collections.abc import Iterator

import numpy as np
from tvm import tirx
from tvm.ir import Call, Expr, TensorLoad, Var

from tunespace.kit import ir, span_of

_EXPONENTS = range(120, 130)  # around the bias of an 8-bit exponent; most others would overflow or vanish
_MOST_CODES = 256


def ranges_of_bits(func: tirx.PrimFunc) -> dict[Var, range]:
    """For each tensor of such integers, the range to draw its elements from."""
    found: dict[Var, range] = {}
    integers = [node for node in ir.find_all(func, Expr) if ir.is_integer(node)]
    for node in integers:
        if type(node).__name__ in ("BitwiseAnd", "FloorMod", "RShift") and _is_a_code(node):
            for tensor in _packed_in(node.a):  # every bit counts, so small numbers would leave most codes at zero
                limits = np.iinfo(ir.dtype_of(tensor))
                found[tensor] = range(limits.min, limits.max + 1)
    for node in integers:
        if type(node).__name__ in ("RShift", "LShift") and isinstance(count := _uncast(node.b), TensorLoad):
            found[count.source] = range(8 * ir.bytes_of(ir.dtype_of(node)))
    for call in ir.find_all(func, Call):
        if getattr(call.op, "name", "").rpartition(".")[2] in ("exp2", "pow") and ir.is_float(ir.dtype_of(call)):
            tensors = (load.source for load in ir.loads([call.args[-1]]))
            found |= {tensor: _EXPONENTS for tensor in tensors if ir.dtype_of(tensor) == "uint8"}
    unsafe = set(_unmasked_indices(func))
    return {tensor: values for tensor, values in found.items() if tensor not in unsafe}


def _is_a_code(value: Expr) -> bool:
    low, high = span_of(value)
    return high - low < _MOST_CODES


def _uncast(value: Expr) -> Expr:
    return _uncast(value.value) if isinstance(value, tirx.Cast) else value


def _packed_in(value: Expr) -> Iterator[Var]:
    """The tensors whose bits reach `value` through shifts, casts and choices alone."""
    kind = type(value).__name__
    if isinstance(value, TensorLoad) and ir.is_integer(value):
        yield value.source
    elif kind in ("Cast", "RShift", "FloorDiv"):
        yield from _packed_in(value.value if kind == "Cast" else value.a)
    elif (choice := ir.as_choice(value)) is not None:
        yield from (tensor for side in choice[1:] for tensor in _packed_in(side))


def _unmasked_indices(func: tirx.PrimFunc) -> Iterator[Var]:
    """The tensors of which some values would put an access outside its buffer."""
    accesses = [(load.source, load.indices) for load in ir.loads(func)]
    accesses += [(store.buffer, store.indices) for store in ir.find_all(func, tirx.BufferStore)]
    for buffer, indices in accesses:
        for extent, index in zip(buffer.shape, indices, strict=True):
            if (loads := ir.loads([index])) and not 0 <= span_of(index)[0] <= span_of(index)[1] < int(extent):
                yield from (load.source for load in loads)
