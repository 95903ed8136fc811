"""One launch for a row's reductions and for the elementwise work that follows them."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from tvm.ir import Var
from tvm.s_tir import Schedule
from tvm.s_tir.schedule.analysis import is_output_block

from tunespace.api import Block, Context, Declined, ScheduleRule, Target, require_positive
from tunespace.kit import extent_of, ir, top_blocks
from tunespace_cross_thread_reduce.lanes import bind_rows, bind_terms, length, refusal, sample_lanes


@dataclass(frozen=True)
class FusedRows(ScheduleRule):
    """Let a block's threads reduce a row, keep the results in registers, and write the row's output."""

    name: str = "fused-rows"
    threads: tuple[int, ...] = (32, 64, 128, 256, 512, 1024)
    """Threads to try along a contiguous row."""

    promise = 20
    family_suffix = "fused"
    whole_function = True

    def __post_init__(self) -> None:
        require_positive(self, "threads")

    def serves(self, target: Target) -> bool | Declined:
        return target.is_gpu or Declined("needs a GPU")

    def apply(self, sch: Schedule, block: Block, context: Context) -> Sequence[Schedule] | Declined:
        *reductions, last = (Block.of(sch, rv) for rv in top_blocks(sch))
        if not reductions or not last.is_elementwise:
            return Declined("does not end in elementwise work on the results of reductions")
        for reduction in reductions:
            if (declined := refusal(reduction)) is not None:
                return Declined(f"block {reduction.name} {declined.reason}")
            if is_output_block(sch, reduction.rv):
                return Declined(f"block {reduction.name} writes an output")
        row_axes = _row_axes(reductions, last)
        if isinstance(row_axes, Declined):
            return row_axes

        axes = [axis.var for axis in last.stmt.iter_vars]
        rows = [loop for loop, axis in zip(last.loops, axes, strict=True) if axis in row_axes]
        rest = [loop for loop, axis in zip(last.loops, axes, strict=True) if axis not in row_axes]
        rows = rows or [sch.add_unit_loop(last.loops[0] if last.loops else last.rv)]
        rest = rest or [sch.add_unit_loop(last.rv)]
        sch.reorder(*rows, *rest)
        longest = max((reduction.stmt for reduction in reductions), key=length)
        lanes = sample_lanes(sch, longest, extent_of(sch, *rows), self.threads, context.target)
        row = bind_rows(sch, rows, lanes)
        _, lane = sch.split(sch.fuse(*rest), [None, lanes.width])
        sch.bind(lane, lanes.along)
        for reduction in reversed(reductions):
            sch.compute_at(reduction.rv, row, preserve_unit_loops=True)
            for index in range(len(reduction.stmt.writes)):
                # Every thread gets its own copy. In shared memory, TVM would leave out the barrier between
                # the one thread that writes a row's result and the others that read it.
                sch.set_scope(reduction.rv, index, "local")
            bind_terms(sch, reduction.rv, Block.of(sch, reduction.rv).reduction_loops, lanes)
        return [sch]


def _row_axes(reductions: list[Block], last: Block) -> list[Var] | Declined:
    """The axes of the last block that pick a row, if every block reads only its own row's results."""
    results = [write.source for block in reductions for write in block.stmt.writes]
    if len(last.loops) != len(last.stmt.iter_vars):
        return Declined(f"block {last.name} does not have one loop for each axis")
    for block in (*reductions, last):
        spatial = {axis.var: int(axis.dom.extent) for axis in ir.spatial_axes(block.stmt)}
        reads = [load for load in ir.loads(block.stmt.body) if load.source in results]
        picks = {tuple(i for i in read.indices if spatial.get(i, 1) > 1) for read in reads}
        sizes = {prod(ir.shape_of(read.source)) for read in reads}
        if len(picks) != 1 or sizes != {prod(spatial[axis] for axis in next(iter(picks)))}:
            return Declined(f"block {block.name} reads results of other rows than its own")
    return list(picks.pop())
