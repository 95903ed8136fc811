"""Rewrite a function's expressions over flat buffers and 32-bit indices, which is the form that a nest has."""

from collections.abc import Iterable, Mapping
from math import prod

import tvm
from tvm import tirx
from tvm.ir import Expr, TensorLoad, Var
from tvm_ffi import structural_map

from tunespace.api import Declined
from tunespace.kit import Axes, analyzer_over, ir, place_values
from tunespace_cpu_tiling.nests.nest import COMPARISONS, ZERO, new_buffer

_ARITHMETIC = (tirx.Add, tirx.Sub, tirx.Mul, tirx.FloorDiv, tirx.FloorMod, tirx.Min, tirx.Max)
LARGEST = 2**30
"""The limit on sizes and indices. The sum or the difference of two such numbers still fits 32 bits."""


class FlatBuffers(dict[Var, Var]):
    """The flat buffer that stands for each of a function's buffers. It is made when it is first asked for."""

    def __missing__(self, buffer: Var) -> Var:
        self[buffer] = new_buffer(prod(ir.shape_of(buffer)), ir.dtype_of(buffer))
        return self[buffer]


def check_buffers(buffers: Iterable[Var]) -> bool | Declined:
    """Whether each buffer is compact, and has a fixed size that 32-bit offsets can cover."""
    for buffer in buffers:
        if not 0 < prod(ir.constant(size) or 0 for size in buffer.shape) < LARGEST:
            return Declined(f"{buffer.name} is empty, has a symbolic size, or has {LARGEST} elements or more")
        if buffer.strides or ir.constant(buffer.elem_offset) != 0:
            return Declined(f"{buffer.name} has explicit strides or an offset")
    return True


def flattened(value: Expr, axes: Axes, flat: Mapping[Var, Var]) -> Expr:
    """`value` with flat loads, and with 32 bits for its comparisons of indices. `axes` are its 32-bit variables."""
    analyzer = analyzer_over(axes)

    def flat_load(load: TensorLoad) -> Expr:
        places = zip(load.indices, place_values(ir.shape_of(load.source)), strict=True)
        offset = sum((narrowed(index, analyzer).astype("int32") * step for index, step in places), ZERO)
        return tirx.BufferLoad(flat[load.source], [offset])

    def narrow_test(test: Expr) -> Expr:
        a, b = narrowed(test.a, analyzer), narrowed(test.b, analyzer)
        return type(test)(a, b) if ir.dtype_of(a) == ir.dtype_of(b) else test

    return structural_map([value], [(TensorLoad, flat_load), (COMPARISONS, narrow_test)])[0]


def narrowed(index: Expr, analyzer: tvm.sym.Analyzer) -> Expr:
    """A 64-bit integer computed in 32 bits, if no step of it can overflow. Anything else is returned as it is."""
    if ir.dtype_of(index) != "int64":
        return index
    if isinstance(index, tirx.Cast) and ir.dtype_of(index.value) == "int32":
        return index.value
    bound = analyzer.const_int_bound(index)
    if not -LARGEST < bound.min_value <= bound.max_value < LARGEST:
        return index
    if isinstance(index, tirx.IntImm):
        return tirx.const(index.value, "int32")
    if isinstance(index, _ARITHMETIC):
        a, b = narrowed(index.a, analyzer), narrowed(index.b, analyzer)
        return type(index)(a, b) if ir.dtype_of(a) == ir.dtype_of(b) == "int32" else index
    return index
