"""CPU finishing that any rule can use: threads over the outer loops, vectors over the innermost."""

from tvm.s_tir import Schedule

from tunespace.api.block import Block, extent_of, leading_spatial_loops
from tunespace.api.ir import bytes_of, dtype_of
from tunespace.api.target import Target

_MIN_PARALLEL_WORK = 1 << 13  # below this many iterations, waking the thread pool costs more than it saves


def parallelize(sch: Schedule, block: Block, target: Target) -> None:
    """The plain schedule of a block on a CPU."""
    work = extent_of(sch, *block.loops)
    loops = leading_spatial_loops(sch, block)
    if block.is_elementwise and loops and len(loops) == len(block.loops):
        lanes = target.vector_bits // 8 // bytes_of(dtype_of(block.stmt.body.buffer))
        extent = extent_of(sch, loops[-1])
        while extent % lanes:
            lanes //= 2
        if lanes > 1:
            loops[-1], vector = sch.split(loops[-1], [None, lanes])
            sch.vectorize(vector)
    if loops and target.cores > 1 and (work >= _MIN_PARALLEL_WORK or not block.is_elementwise):
        # Fuse no more loops than the threads need: each one fused costs a division in every index.
        count = next((i for i in range(1, len(loops)) if extent_of(sch, *loops[:i]) >= 8 * target.cores), None)
        sch.parallel(sch.fuse(*loops[:count]))
