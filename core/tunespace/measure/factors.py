"""Prepare the factors of a sliced function's products, so that a plain schedule sums them quickly on a GPU.

A factor that many terms share is stored once, in a buffer of its own, if it takes arithmetic to compute or if
neighbouring threads would read it far apart. It is stored in its own type, so no value changes.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import prod

import tvm
from tvm import s_tir, tirx
from tvm.ir import Expr, TensorLoad, Var

from tunespace.kit import ir
from tunespace.space.limits import elements_in
from tunespace.workloads.independence import buffers_in, only_block
from tunespace.workloads.nests import nest_storing
from tunespace.workloads.slicing import Sliced

_FEWEST_USES = 16  # of each element of a factor; with fewer, writing it and reading it back saves little


def with_factors_stored(sliced: Sliced) -> Sliced:
    nests, buffers = list[tirx.Stmt](), list(sliced.slice_buffers)
    most_elements = max(map(elements_in, buffers))
    for nest in sliced.repeated:
        (block,) = ir.blocks_of(nest)
        if _is_a_whole_product(nest, block):
            factors = _Factors(block, most_elements)
            total, term = block.body.value.a, factors.replaced_in(block.body.value.b)
            if factors.buffers:
                nests += factors.nests
                buffers += factors.buffers
                body = tirx.BufferStore(block.body.buffer, total + term, block.body.indices)
                reads = [
                    read for read in (*block.reads, *factors.regions) if read.source in buffers_in([body, block.init])
                ]
                nest = _with_block(nest, ir.replace_block(block, body=body, reads=reads))
        nests.append(nest)
    return replace(sliced, repeated=nests, slice_buffers=buffers)


def _is_a_whole_product(nest: tirx.Stmt, block: s_tir.SBlock) -> bool:
    """Whether the block adds up products, and runs at every point of its axes, where the factors will be computed."""
    store, realize = block.body, only_block(nest)
    if realize is None or not isinstance(store, tirx.BufferStore) or not isinstance(store.value, tirx.Add):
        return False
    loops = {loop.loop_var: ir.constant(loop.extent) for loop in ir.find_all(nest, tirx.For)}
    axes = zip(realize.iter_values, block.iter_vars, strict=True)
    runs_everywhere = all(loops.pop(value, 1) == ir.constant(axis.dom.extent) for value, axis in axes)
    is_product = isinstance(store.value.b, tirx.Mul | tirx.Cast) and store.buffer not in buffers_in(store.value.b)
    from_zero = all(ir.is_zero(axis.dom.min) for axis in block.iter_vars)
    return runs_everywhere and from_zero and is_product and bool(ir.reduced_axes(block) and ir.spatial_axes(block))


def _with_block(nest: tirx.Stmt, block: s_tir.SBlock) -> tirx.Stmt:
    if isinstance(nest, tirx.For):
        return tirx.For(nest.loop_var, nest.min, nest.extent, nest.kind, _with_block(nest.body, block))
    return s_tir.SBlockRealize(nest.iter_values, nest.predicate, block)


class _Factors:
    """The factors that are stored for one block, with the nests that compute them and the regions that it reads."""

    def __init__(self, block: s_tir.SBlock, most_elements: int) -> None:
        *rows, self._column = ir.spatial_axes(block)
        self._axes = [*rows, *ir.reduced_axes(block), self._column]  # neighbouring threads differ in the column
        self._name, self._most_elements = block.name_hint, most_elements
        self.buffers: list[Var] = []
        self.nests: list[tirx.Stmt] = []
        self.regions: list[tirx.BufferRegion] = []

    def replaced_in(self, value: Expr) -> Expr:
        """`value`, reading its shared factors from buffers. No read is ever taken out from under its condition."""
        axes = [axis for axis in self._axes if axis.var in ir.variables(value)]
        is_shared = bool(axes) and _points(axes) <= min(self._most_elements, _points(self._axes) // _FEWEST_USES)
        if isinstance(value, tirx.Cast):
            widens = ir.bytes_of(ir.dtype_of(value)) >= ir.bytes_of(ir.dtype_of(value.value))
            if widens or not is_shared:
                return tirx.Cast(ir.dtype_of(value), self.replaced_in(value.value))
        if isinstance(value, tirx.Mul) and not is_shared:
            return tirx.Mul(self.replaced_in(value.a), self.replaced_in(value.b))
        is_quick = isinstance(value, TensorLoad) and self._column.var not in ir.variables(list(value.indices[:-1]))
        return self._stored(value, axes) if is_shared and not is_quick else value

    def _stored(self, factor: Expr, axes: Sequence[tirx.IterVar]) -> Expr:
        name, at = f"{self._name}_factor{len(self.buffers)}", [axis.var for axis in axes]
        buffer = tirx.decl_buffer([axis.dom.extent for axis in axes], ir.dtype_of(factor), name, layout=None)
        self.buffers.append(buffer)
        self.nests.append(
            nest_storing(name, buffer, lambda own: ir.substitute_cast(factor, dict(zip(at, own, strict=True))))
        )
        point = [tvm.ir.Range.from_min_extent(index, tirx.const(1, ir.dtype_of(index))) for index in at]
        self.regions.append(tirx.BufferRegion(buffer, point))
        return tirx.BufferLoad(buffer, at)


def _points(axes: Sequence[tirx.IterVar]) -> int:
    return prod(int(axis.dom.extent) for axis in axes)
