"""A transposed convolution is written as a plain one over an image with zeros between its pixels."""

from dataclasses import dataclass

import tvm
from tvm import s_tir, tirx
from tvm.ir import Expr, TensorLoad, Var
from tvm_ffi import structural_equal

from tunespace.api import ir


@dataclass(frozen=True, eq=False)
class Dilated:
    func: tirx.PrimFunc
    """With `spread` as a further parameter, in place of the block that fills it."""
    spread: Var
    source: Var
    steps: tuple[int, ...]
    """How far apart the source's elements lie in each dimension of `spread`."""


def find_dilated(func: tirx.PrimFunc) -> Dilated | None:
    root = func.body.block
    nests = list(root.body.seq) if isinstance(root.body, tirx.SeqStmt) else []
    for nest in nests:
        blocks = ir.blocks_of(nest)
        if len(blocks) == 1 and (steps := _steps(nest, blocks[0])) is not None:
            spread, source = blocks[0].body.buffer, blocks[0].body.value.args[1].source
            if source in func.params and spread in root.alloc_buffers:
                rest = [x for x in nests if not x.same_as(nest)]
                body = tirx.SeqStmt(rest) if len(rest) > 1 else rest[0]
                kept = [x for x in root.alloc_buffers if not x.same_as(spread)]
                realized = s_tir.SBlockRealize([], True, ir.replace_block(root, body=body, alloc_buffers=kept))
                return Dilated(tirx.PrimFunc([*func.params, spread], realized, attrs=func.attrs), spread, source, steps)
    return None


def _steps(nest: tirx.Stmt, block: s_tir.SBlock) -> tuple[int, ...] | None:
    """For `y[i] = x[i // s] if i % s == 0 else 0`, over the whole of `y`."""
    store, axes = block.body, [x.var for x in block.iter_vars]
    if not isinstance(store, tirx.BufferStore) or not ir.is_branch(store.value):
        return None
    condition, load, fill = store.value.args
    if not isinstance(load, TensorLoad) or getattr(fill, "value", None) != 0 or len(load.indices) != len(axes):
        return None
    loops, (realize,) = ir.find_all(nest, tirx.For), ir.find_all(nest, s_tir.SBlockRealize)
    whole = tuple(ir.constant(x.extent) for x in loops) == ir.shape_of(store.buffer) and ir.constant(realize.predicate)
    if not whole or not _same(store.indices, axes) or not _same(realize.iter_values, [x.loop_var for x in loops]):
        return None
    steps = tuple(ir.constant(x.b) or 0 if isinstance(x, tirx.FloorDiv) else 1 for x in load.indices)
    sizes = zip(ir.shape_of(store.buffer), ir.shape_of(load.source), steps, strict=True)
    if any(step < 1 or (n - 1) // step != inner - 1 for n, inner, step in sizes):
        return None
    spaced = [(x, step) for x, step in zip(axes, steps, strict=True) if step > 1]
    if not spaced or not _same(load.indices, [x // step for x, step in zip(axes, steps, strict=True)]):
        return None
    return (
        steps
        if _same([condition], [tirx.all(*(tirx.EQ(x % step, tirx.const(0, ir.dtype_of(x))) for x, step in spaced))])
        else None
    )


def _same(found: list[Expr], wanted: list[Expr]) -> bool:
    simplify = tvm.sym.Analyzer().simplify
    return structural_equal([simplify(x) for x in found], [simplify(x) for x in wanted])
