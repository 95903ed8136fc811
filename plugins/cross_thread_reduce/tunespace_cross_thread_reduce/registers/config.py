"""One setting of the knobs for contiguous rows: how a row is shared out, and how long that should take."""

from dataclasses import dataclass
from math import ceil, log2

from tunespace.api import Declined
from tunespace.kit import Config, ir, largest
from tunespace_cross_thread_reduce.registers.problem import RowProblem, Stream

BUSY_THREADS = 1024  # on each multiprocessor, for enough loads to be in flight

_MOST_HELD_BYTES = 256  # of a row, in one thread: a quarter of the registers that the thread can have
_REGISTER_BYTES = 4
_ROWS_PER_CORE = 4  # with this many rows for each multiprocessor, cutting them up gains nothing

# The cost model's figures. The shares are of the time that one pass over the rows takes.
_BEST_STEPS, _BEST_THREADS = 4, 256
_SHAPE_SHARE = 0.05  # for each halving or doubling away from those two
_REREAD_SHARE = 0.3  # for a further pass, which reads from the cache
_LAUNCH_SHARE = 0.1
_LAUNCH_VECTORS = 1 << 17  # that a card reads and writes in the time of a launch
_CLUSTER_SHARE = 0.05


@dataclass(frozen=True)
class RowsConfig(Config[RowProblem]):
    threads: int
    """The threads along one row."""
    stacked: int
    """Rows in a block."""
    splits: int
    """The blocks along one row. With several, each reduction is a launch, and the next launch folds its parts."""
    cluster: bool
    """If true, a row's blocks form a cluster instead, and fold their parts within one launch."""
    hold: bool
    """If true, the row stays in registers between its uses."""

    @property
    def steps(self) -> int:
        """How many vectors of a row one thread has."""
        return ceil(largest(self.problem.length) / (self.splits * self.threads * self.problem.lanes))

    @property
    def launches(self) -> int:
        return 1 if self.splits == 1 or self.cluster else len(self.problem.reductions) + 1

    @property
    def held(self) -> list[Stream]:
        """The streams that stay in registers, because more than one expression reads them."""
        problem = self.problem
        readers = [*(reduction.term for reduction in problem.reductions), problem.output.value]
        uses = [stream for reader in readers for stream in problem.streams_of(reader)]
        return [stream for stream in problem.streams if self.hold and uses.count(stream) > 1]

    def check(self) -> bool | Declined:
        problem, target, block = self.problem, self.target, self.threads * self.stacked
        held = self.steps * problem.lanes * sum(ir.bytes_of(ir.dtype_of(stream.element)) for stream in self.held)
        if block > target.max_threads or problem.rows % self.stacked:
            return Declined("the block is too large, or its rows do not divide the function's")
        if self.cluster and not (1 < self.splits <= target.max_cluster_blocks and self.threads % target.warp_size == 0):
            return Declined(
                f"a cluster has several blocks of whole warps, and this card allows {target.max_cluster_blocks}"
            )
        if self.hold and (not held or self.launches > 1):
            return Declined("nothing is read twice in one launch")
        if held > _MOST_HELD_BYTES or held * block > target.registers * _REGISTER_BYTES // 2:
            return Declined("the row does not fit the registers")
        if self.splits > 1 and (self.stacked > 1 or problem.rows >= _ROWS_PER_CORE * target.cores):
            return Declined("there are rows enough for the card")
        return True

    def cost(self) -> float:
        problem, cores = self.problem, self.target.cores
        passes = 1 if self.hold else 1 + _REREAD_SHARE * (len(problem.reductions) - 1 + problem.writes_rows)
        idle = max(1, BUSY_THREADS * cores / (problem.rows * self.splits * self.threads))
        shape = abs(log2(self.steps / _BEST_STEPS)) + abs(log2(self.threads * self.stacked / _BEST_THREADS)) / 2
        unreached = max(1, cores / (problem.rows // self.stacked * self.splits))
        launch = _LAUNCH_SHARE + _LAUNCH_VECTORS * problem.lanes / (problem.rows * problem.length)
        joining = launch * (self.launches - 1) + _CLUSTER_SHARE * self.cluster
        return passes * (idle * unreached) ** 0.5 * (1 + _SHAPE_SHARE * shape + joining)
