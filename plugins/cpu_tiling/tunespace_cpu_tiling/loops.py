"""The schedule that every block has on a CPU."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from tvm import tirx
from tvm.s_tir import Schedule, ScheduleError
from tvm.s_tir.schedule import LoopRV, SBlockRV

from tunespace.api import Block, Context, Declined, ScheduleRule, Target, require_positive
from tunespace.kit import choose, extent_of, ir, parallelize
from tunespace_cpu_tiling.registers import lanes_of

_MIN_PARALLEL_WORK = 1 << 14


@dataclass(frozen=True)
class VectorLoops(ScheduleRule):
    """Run a block's outer loops on threads, and vectorise along whichever axis is contiguous in memory."""

    name: str = "cpu-loops"
    vectors: tuple[int, ...] = (1, 2, 4, 8)
    """Vector registers that accumulate side by side in a reduction."""
    rows: tuple[int, ...] = (1, 2, 4)
    """Results computed together, so that they share loads."""

    family_suffix = "loops"

    def __post_init__(self) -> None:
        require_positive(self, "vectors", "rows")

    def serves(self, target: Target) -> bool | Declined:
        return target.is_cpu or Declined("needs a CPU")

    def apply(self, sch: Schedule, block: Block, context: Context) -> Sequence[Schedule] | Declined:
        target = context.target
        plain = len(block.loops) == len(block.stmt.iter_vars) and block.stmt.init is not None
        if not block.reduction_loops or not plain or not isinstance(block.stmt.body, tirx.BufferStore):
            parallelize(sch, block, target)
            return [sch]
        lanes = lanes_of(ir.dtype_of(block.stmt.body.buffer), target)
        axis = _contiguous_loop(block)
        vectorize = self._across_results if any(map(axis.same_as, block.spatial_loops)) else self._along_terms
        try:
            vectorize(attempt := sch.copy(), block, axis, lanes, target)
            return [attempt]
        except ScheduleError:  # rfactor knows only the common reducers, and a predicate can forbid reordering
            parallelize(sch, block, target)
        return [sch]

    def _width(self, sch: Schedule, axis: LoopRV, lanes: int) -> tuple[LoopRV, LoopRV]:
        """Split off as many elements as some vectors hold, or else the most that divide the extent.

        TVM does not vectorise an uneven split, and drops its predicate when the block moves.
        """
        extent = extent_of(sch, axis)
        widths = [count * lanes for count in self.vectors if extent % (count * lanes) == 0]
        widths = widths or [max(count for count in range(1, max(self.vectors) * lanes + 1) if extent % count == 0)]
        guess = min(widths, key=lambda width: abs(width - 4 * lanes))
        outer, inner = sch.split(axis, [None, choose(sch, widths, guess)])
        return outer, inner

    def _across_results(self, sch: Schedule, block: Block, axis: LoopRV, lanes: int, target: Target) -> None:
        """Vectorise along an axis of the output, so that each lane holds a result of its own."""
        work = extent_of(sch, *block.loops)
        others = [loop for loop in block.spatial_loops if not loop.same_as(axis)]
        outer, vector = self._width(sch, axis, lanes)
        inner = []
        if others:
            rows = [row for row in self.rows if extent_of(sch, others[-1]) % row == 0] or [1]
            others[-1], row = sch.split(others[-1], [None, choose(sch, rows, rows[-1])])
            inner.append(row)
        sch.reorder(*others, outer, *block.reduction_loops, *inner, vector)
        _run_on_threads(sch, [*others, outer], work, target)
        sch.vectorize(vector)

    def _along_terms(self, sch: Schedule, block: Block, axis: LoopRV, lanes: int, target: Target) -> None:
        """Vectorise along the reduction, so that each lane holds a partial result. A last step folds the lanes."""
        work = extent_of(sch, *block.loops)
        _, vector = self._width(sch, axis, lanes)
        partial = sch.rfactor(vector, factor_axis=-1)
        folding = Block.of(sch, block.rv)
        rows = folding.spatial_loops or (sch.add_unit_loop(folding.loops[0]),)
        sch.reorder(*rows, *folding.reduction_loops)
        row = sch.fuse(*rows)
        sch.compute_at(partial, row, preserve_unit_loops=True)
        _vectorize_lanes(sch, partial)
        _run_on_threads(sch, [row], work, target)
        sch.annotate(block.rv, "meta_schedule.tiling_structure", "SR")  # scheduled, even on one thread
        sch.annotate(partial, "meta_schedule.tiling_structure", "SRS")


def _contiguous_loop(block: Block) -> LoopRV:
    """The loop that walks the last dimension of the largest tensor that the block reads."""
    pairs = zip(block.stmt.iter_vars, block.loops, strict=True)
    loops = {axis.var: loop for axis, loop in pairs if int(axis.dom.extent) > 1}
    reads = sorted(ir.loads(block.stmt.body), key=lambda load: prod(ir.shape_of(load.source)), reverse=True)
    for read in reads:
        for index in reversed(read.indices):
            if walking := [loop for axis, loop in loops.items() if axis in ir.variables(index)]:
                return walking[0]
    return block.loops[-1]


def _vectorize_lanes(sch: Schedule, partial: SBlockRV) -> None:
    """Vectorise the partial results' lanes, which are their last index. After `compute_at`, each axis has one loop."""
    block = Block.of(sch, partial)
    own = block.loops[-len(block.stmt.iter_vars) :]
    lane = own[[axis.var for axis in block.stmt.iter_vars].index(block.stmt.body.indices[-1])]
    sch.reorder(*(loop for loop in own if not loop.same_as(lane)), lane)
    sch.vectorize(lane)


def _run_on_threads(sch: Schedule, loops: list[LoopRV], work: int, target: Target) -> None:
    if target.cores > 1 and work >= _MIN_PARALLEL_WORK:
        sch.parallel(sch.fuse(*loops))
