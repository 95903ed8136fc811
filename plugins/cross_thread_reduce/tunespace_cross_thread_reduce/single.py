"""One launch for each reduction."""

from collections.abc import Sequence
from dataclasses import dataclass

from tvm.s_tir import Schedule

from tunespace.api import Block, Context, Declined, ScheduleRule, Target, require_positive
from tunespace.kit import extent_of
from tunespace_cross_thread_reduce.lanes import bind_rows, bind_terms, refusal, sample_lanes


@dataclass(frozen=True)
class CrossThreadReduce(ScheduleRule):
    """Spread a reduction over the threads of a block."""

    name: str = "block-reduce"
    threads: tuple[int, ...] = (32, 64, 128, 256, 512, 1024)
    """Threads to try along a contiguous reduction."""

    promise = 10

    def __post_init__(self) -> None:
        require_positive(self, "threads")

    def serves(self, target: Target) -> bool | Declined:
        return target.is_gpu or Declined("needs a GPU")

    def apply(self, sch: Schedule, block: Block, context: Context) -> Sequence[Schedule] | Declined:
        if (declined := refusal(block)) is not None:
            return declined
        rows = block.spatial_loops or (sch.add_unit_loop(block.loops[0]),)
        sch.reorder(*rows, *block.reduction_loops)
        lanes = sample_lanes(sch, block.stmt, extent_of(sch, *rows), self.threads, context.target)
        bind_rows(sch, rows, lanes)
        bind_terms(sch, block.rv, block.reduction_loops, lanes)
        return [sch]
