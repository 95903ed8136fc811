"""A block as a schedule rule meets it, and the walks over a schedule that rules share."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass

import tvm
from tvm import s_tir, tirx
from tvm.s_tir import Schedule, ScheduleError
from tvm.s_tir.schedule import LoopRV, SBlockRV

from tunespace.api.ir import blocks_of, constant

_loop_kind = tvm.get_global_func("s_tir.schedule.GetLoopIterType")


@dataclass(frozen=True)
class Block:
    """A snapshot of one block. Take another with `Block.of` after changing its loops."""

    rv: SBlockRV
    """What the schedule's primitives take."""
    stmt: s_tir.SBlock
    loops: tuple[LoopRV, ...]
    spatial_loops: tuple[LoopRV, ...]
    reduction_loops: tuple[LoopRV, ...]
    is_scheduled: bool
    """Whether a rule has already bound, vectorised, parallelised or tiled its loops."""

    @staticmethod
    def of(sch: Schedule, rv: SBlockRV) -> Block:
        stmt, loops = sch.get(rv), tuple(sch.get_loops(rv))
        kinds = [_loop_kind(sch, x) for x in loops]
        scheduled = "meta_schedule.tiling_structure" in stmt.annotations or any(
            sch.get(x).kind != tirx.ForKind.SERIAL for x in loops
        )
        spatial = tuple(x for x, kind in zip(loops, kinds, strict=True) if kind == "S")
        reduction = tuple(x for x, kind in zip(loops, kinds, strict=True) if kind == "R")
        return Block(rv, stmt, loops, spatial, reduction, scheduled)

    @property
    def name(self) -> str:
        return self.stmt.name_hint

    @property
    def is_elementwise(self) -> bool:
        return is_elementwise(self.stmt)


def is_elementwise(stmt: s_tir.SBlock) -> bool:
    """One store for each point of its loops: no reduction, and no block inside it."""
    return all(x.iter_type == tirx.IterVar.DataPar for x in stmt.iter_vars) and isinstance(stmt.body, tirx.BufferStore)


def extent_of(sch: Schedule, *loops: LoopRV) -> int:
    """The product of the loops' extents. A symbolic extent counts as 1."""
    total = 1
    for loop in loops:
        total *= constant(sch.get(loop).extent) or 1
    return total


def leading_spatial_loops(sch: Schedule, block: Block) -> list[LoopRV]:
    """The outermost loops that can be fused and run in parallel, moved outside the reduction if need be."""
    if block.reduction_loops and not block.is_scheduled and _is_alone(sch, block):
        sch.reorder(*block.spatial_loops, *block.reduction_loops)
        return list(block.spatial_loops)
    loops = []
    for loop in block.loops:
        stmt = sch.get(loop)
        if not any(loop.same_as(x) for x in block.spatial_loops) or stmt.kind != tirx.ForKind.SERIAL:
            break
        loops.append(loop)
        if isinstance(stmt.body, tirx.SeqStmt):
            break
    return loops


def _is_alone(sch: Schedule, block: Block) -> bool:
    return not any(isinstance(sch.get(x).body, tirx.SeqStmt) for x in block.loops)


def schedule_of_copy(func: tirx.PrimFunc) -> Schedule:
    """TVM edits in place what it takes for unshared, and overlooks a body that two functions share."""
    return Schedule(s_tir.renew_defs(func).with_attr("global_symbol", "main"))


def root_block(sch: Schedule) -> SBlockRV:
    return sch.get_sblock(sch.mod["main"].body.block.name_hint)


def top_blocks(sch: Schedule) -> list[SBlockRV]:
    """The blocks directly under the root, producers first."""
    return list(sch.get_child_blocks(root_block(sch)))


def annotated_blocks(sch: Schedule, key: str) -> list[SBlockRV]:
    """The blocks, at any depth, that carry an annotation. Names are no guide: they need not be unique."""

    def search(parent: SBlockRV) -> list[SBlockRV]:
        found = []
        for rv in sch.get_child_blocks(parent):
            stmt = sch.get(rv)
            if key in stmt.annotations:
                found.append(rv)
            elif any(key in x.annotations for x in blocks_of(stmt)):
                found += search(rv)
        return found

    return search(root_block(sch))


def producer_of(sch: Schedule, block: SBlockRV, read: int) -> SBlockRV:
    """The block that writes the `read`-th buffer that `block` reads."""
    buffer = sch.get(block).reads[read].source
    return next(x for x in sch.get_producers(block) if sch.get(x).writes[0].source.same_as(buffer))


def inline_producers(sch: Schedule, block: SBlockRV) -> None:
    """Fold into `block` every chain of elementwise blocks that feeds it."""
    while any(_try_inline(sch, x, into_producer=False) for x in sch.get_producers(block)):
        pass


def inline_consumers(sch: Schedule, block: SBlockRV) -> None:
    """Fold into the elementwise `block` the chain of elementwise blocks that alone read it: its epilogue.

    Call this after moving `block` to its place. Inlining the end of a padded form leaves a predicate that
    guards the output's edge, and TVM's `reverse_compute_at` drops predicates.
    """
    while len(consumers := sch.get_consumers(block)) == 1:
        for other in sch.get_producers(consumers[0]):
            if not sch.get(other).same_as(sch.get(block)):
                _try_inline(sch, other, into_producer=False)
        if not _try_inline(sch, consumers[0], into_producer=True):
            break


def _try_inline(sch: Schedule, rv: SBlockRV, *, into_producer: bool) -> bool:
    block = Block.of(sch, rv)
    if block.is_elementwise and not block.is_scheduled:
        with suppress(ScheduleError):  # TVM offers no way to ask first; a refusal changes nothing
            sch.reverse_compute_inline(rv) if into_producer else sch.compute_inline(rv)
            return True
    return False
