"""A block of a schedule, as a schedule rule meets it."""

from __future__ import annotations

from dataclasses import dataclass

import tvm
from tvm import s_tir, tirx
from tvm.s_tir import Schedule
from tvm.s_tir.schedule import LoopRV, SBlockRV

_loop_kind = tvm.get_global_func("s_tir.schedule.GetLoopIterType")


@dataclass(frozen=True)
class Block:
    """A snapshot of one block. Take another with `Block.of` after changing its loops."""

    rv: SBlockRV
    """The handle that the schedule's primitives take."""
    stmt: s_tir.SBlock
    loops: tuple[LoopRV, ...]
    spatial_loops: tuple[LoopRV, ...]
    reduction_loops: tuple[LoopRV, ...]
    is_scheduled: bool
    """Whether a rule has already bound, vectorised, parallelised or tiled its loops."""

    @staticmethod
    def of(sch: Schedule, rv: SBlockRV) -> Block:
        stmt, loops = sch.get(rv), tuple(sch.get_loops(rv))
        kinds = [_loop_kind(sch, loop) for loop in loops]
        is_tiled = any(mark in stmt.annotations for mark in ("meta_schedule.tiling_structure", "tunespace.tensorize"))
        scheduled = is_tiled or any(sch.get(loop).kind != tirx.ForKind.SERIAL for loop in loops)
        spatial = tuple(loop for loop, kind in zip(loops, kinds, strict=True) if kind == "S")
        reduction = tuple(loop for loop, kind in zip(loops, kinds, strict=True) if kind == "R")
        return Block(rv, stmt, loops, spatial, reduction, scheduled)

    @property
    def name(self) -> str:
        return self.stmt.name_hint

    @property
    def is_elementwise(self) -> bool:
        """Whether the block is one store for each point of its loops, with no reduction and no block inside it."""
        is_spatial = all(axis.iter_type == tirx.IterVar.DataPar for axis in self.stmt.iter_vars)
        return is_spatial and isinstance(self.stmt.body, tirx.BufferStore)
