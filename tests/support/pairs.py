"""A small instruction that any CPU can run, and a rule that tensorizes with it by hand."""

from dataclasses import dataclass

import tvm.tirx.script.builder as T
from tvm import tirx

from tunespace import api, kit


@dataclass(frozen=True)
class Pairs(api.IntrinGroup):
    name: str = "pairs"
    terms: int = 2
    """With 1 it is wrong."""
    scope: str = "local"

    def intrinsics(self, read_scope, write_scope):
        def emit(a, b, c):
            row = tirx.Ramp(0, 1, 8)
            for k in range(self.terms):
                T.buffer_store(c, c[row] + tirx.Broadcast(a[k], 8) * b[k, row], [row])

        places = [("global", (2,)), ("global", (2, 8)), (self.scope, (8,))]
        return [api.Intrinsics(kit.matmul_intrinsic(*(kit.Fragment(x, "float32", y) for x, y in places), emit))]


@dataclass(frozen=True)
class ByHand(api.ScheduleRule):
    name: str = "by-hand"
    depth: int = 2
    cached: bool = True
    decomposed: bool = True

    def apply(self, sch, block, context):
        if not block.reduction_loops:
            return api.Declined("has no reduction")
        (instruction,) = kit.instructions_of(context.intrin_groups[0], "global", "global")
        _, j, k = block.loops
        (j0, j1), (k0, k1) = sch.split(j, [None, 8]), sch.split(k, [None, self.depth])
        sch.reorder(j0, k0, j1, k1)
        if self.cached:
            sch.reverse_compute_at(sch.cache_write(block.rv, 0, "local"), j0)
        if self.decomposed:
            sch.decompose_reduction(block.rv, k0)
        sch.tensorize(j1, instruction.members["compute"])
        return [sch]
