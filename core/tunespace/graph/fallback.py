"""The schedule of a function that is not tuned. It takes any sizes, and leaves the order of every sum alone."""

from contextlib import suppress

from tvm import tirx
from tvm.s_tir import ScheduleError
from tvm.s_tir.schedule.analysis import is_output_block

from tunespace.api import Block, Target
from tunespace.kit import schedule_of_copy, top_blocks
from tunespace.measure.reference import plainly_parallel


def default_schedule(func: tirx.PrimFunc, target: Target) -> tirx.PrimFunc:
    sch = schedule_of_copy(func)
    for rv in top_blocks(sch):
        block, readers = Block.of(sch, rv), sch.get_consumers(rv)
        cheap = len(readers) == 1 and Block.of(sch, readers[0]).is_elementwise
        if cheap and block.is_elementwise and not is_output_block(sch, rv):
            with suppress(ScheduleError):
                sch.compute_inline(rv)
    return plainly_parallel(sch.mod["main"], target)
