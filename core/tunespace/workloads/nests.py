"""Recognising and building the loop nests that the normal form and the reference both rewrite."""

from collections.abc import Callable, Sequence

import tvm
import tvm_ffi
from tvm import s_tir, tirx
from tvm.ir import Expr, Var
from tvm_ffi import structural_equal

from tunespace.kit import ir


def whole_sum(nest: tirx.Stmt) -> s_tir.SBlock | None:
    """The nest's only block, if it is `c[i, ...] = c[i, ...] + term`, summed over other axes, for the whole of `c`."""
    if len(blocks := ir.blocks_of(nest)) != 1 or not isinstance(store := blocks[0].body, tirx.BufferStore):
        return None
    (block,) = blocks
    kept = {axis.var: _extent(axis.dom.extent) for axis in ir.spatial_axes(block)}
    summed = ir.reduced_axes(block)
    if not summed or len(kept) + len(summed) < len(block.iter_vars) or not isinstance(store.value, tirx.Add):
        return None
    # Each kept axis is the index of one dimension, and covers it.
    covers = tuple(kept.pop(index, 1) for index in store.indices) == tuple(map(_extent, store.buffer.shape))
    reads_back = structural_equal(store.value.a, tirx.BufferLoad(store.buffer, store.indices))
    reads_more = any(load.source.same_as(store.buffer) for load in ir.loads(store.value.b))
    return block if covers and set(kept.values()) <= {1} and reads_back and not reads_more else None


def _extent(size: Expr) -> int | str:
    return str(size) if (known := ir.constant(size)) is None else known


def summing_into(nest: tirx.Stmt, total: Var, start: Expr, term: Expr) -> tirx.Stmt:
    """A nest that `whole_sum` accepts, changed to sum `term` from `start` into the buffer `total`."""

    def rewrite(block: s_tir.SBlock) -> s_tir.SBlock:
        at = list(block.body.indices)
        return ir.replace_block(
            block,
            init=tirx.BufferStore(total, start, at),
            body=tirx.BufferStore(total, tirx.BufferLoad(total, at) + term, at),
            reads=[read for read in block.reads if not read.source.same_as(block.body.buffer)],
            writes=[tirx.BufferRegion(total, block.writes[0].region)],
        )

    return tvm_ffi.structural_map(nest, (s_tir.SBlock, rewrite))


def elementwise_nest(name: str, result: Var, sources: Sequence[Var], value: Callable[..., Expr]) -> tirx.Stmt:
    """A nest that stores `value` of the sources' elements into `result`. All the buffers have one shape."""
    return _nest(name, result, lambda at: value(*(tirx.BufferLoad(source, at) for source in sources)), sources)


def nest_storing(name: str, result: Var, element: Callable[[list[Var]], Expr]) -> tirx.Stmt:
    """A nest that stores `element` of each position into `result`. The element may read any part of any buffer."""
    return _nest(name, result, element, ())


def _nest(name: str, result: Var, element: Callable[[list[Var]], Expr], read_in_place: Sequence[Var]) -> tirx.Stmt:
    loops, at = ([Var(f"{letter}{i}", ir.dtype_of(size)) for i, size in enumerate(result.shape)] for letter in "iv")
    axes = [tirx.IterVar(tvm.ir.Range(result.shape[i]), var, tirx.IterVar.DataPar) for i, var in enumerate(at)]
    point = [tvm.ir.Range.from_min_extent(var, tirx.const(1, ir.dtype_of(var))) for var in at]
    store = tirx.BufferStore(result, element(at), at)
    *reads, write = (tirx.BufferRegion(buffer, point) for buffer in (*read_in_place, result))
    others = dict.fromkeys(load.source for load in ir.loads(store) if load.source not in set(read_in_place))
    reads += [tirx.BufferRegion(buffer, list(map(tvm.ir.Range, buffer.shape))) for buffer in others]
    nest = s_tir.SBlockRealize(loops, True, s_tir.SBlock(axes, reads, [write], name, store))
    for loop, size in reversed(list(zip(loops, result.shape, strict=True))):
        nest = tirx.For(loop, tirx.const(0, ir.dtype_of(loop)), size, tirx.ForKind.SERIAL, nest)
    return nest
