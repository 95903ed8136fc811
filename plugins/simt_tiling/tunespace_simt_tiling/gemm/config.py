"""One setting of the knobs: what it needs of the card, and how long it should take."""

from dataclasses import dataclass
from functools import cached_property
from math import ceil, prod

from tunespace.api import Declined
from tunespace.kit import Config, GemmProblem, ir, largest, resident_blocks

LANES = 4  # float32 values in a 128-bit vector
WARP_ROWS, WARP_COLUMNS = 4, 8
"""How a warp's threads are laid out, so that together they read few distinct vectors from shared memory."""
_OTHER_REGISTERS = 32  # of a thread, for addresses and counters
_MOVE_INSTRUCTIONS = 3  # to bring one element from global to shared memory
_STEP_INSTRUCTIONS = 20  # of a thread in each step, for its barrier and its counters
_EDGE_STEPS = 2  # the first fetch and the epilogue each cost about one step
_LONG_SUM = 8  # steps; a shorter sum does not repay adding up two teams' halves
BUSY_THREADS = 256  # on a multiprocessor, for latency to be hidden


@dataclass(frozen=True)
class GemmConfig(Config[GemmProblem]):
    """A block computes `rows` by `columns` results, `depth` steps of K at a time, and a thread a smaller tile."""

    rows: int
    columns: int
    depth: int
    thread_rows: int
    thread_columns: int

    @property
    def team_threads(self) -> int:
        """The threads that together hold one sum for each result of the tile."""
        return self.rows // self.thread_rows * (self.columns // self.thread_columns)

    @cached_property
    def teams(self) -> int:
        """Where the tiles are too few to keep the card busy, two teams each sum half of every step."""
        busy = self._blocks_of_a_core * self.team_threads >= BUSY_THREADS
        fits = resident_blocks(self.target, 2 * self.team_threads, self._registers(2)) >= self._blocks_of_a_core
        exchange = self.team_threads * self.thread_columns * ir.bytes_of("float32")
        has_room = self._tile_bytes + exchange <= self.target.max_static_shared_bytes
        return 2 if not busy and fits and has_room and self.depth % 8 == 0 and largest(self.steps) >= _LONG_SUM else 1

    @property
    def threads(self) -> int:
        return self.teams * self.team_threads

    @property
    def _blocks_of_a_core(self) -> int:
        return ceil(largest(prod(self.problem.tile_grid(self.rows, self.columns))) / self.target.cores)

    @property
    def _tile_bytes(self) -> int:
        """The shared memory for two steps of both operands, with padded rows."""
        return 2 * self.depth * (self.rows + self.columns + 2 * LANES) * ir.bytes_of("float32")

    @property
    def steps(self) -> int:
        return ceil(self.problem.extents[3] / self.depth)

    def _registers(self, teams: int) -> int:
        """About how many registers a thread needs: for its sums, two sets of factors, and its share of a fetch."""
        factors, fetched = self.thread_rows + self.thread_columns, (self.rows + self.columns) * self.depth
        return (
            self.thread_rows * self.thread_columns
            + 2 * factors
            + ceil(fetched / teams / self.team_threads)
            + _OTHER_REGISTERS
        )

    def check(self) -> bool | Declined:
        if self.rows % (self.thread_rows * WARP_ROWS) or self.columns % (self.thread_columns * WARP_COLUMNS):
            return Declined("the tile is no whole number of warps")
        if not resident_blocks(self.target, self.threads, self._registers(self.teams)):
            return Declined("the block has too many threads or registers")
        fits = self._tile_bytes <= self.target.max_static_shared_bytes
        return fits or Declined("the tiles do not fit static shared memory")

    def cost(self) -> float:
        """Instructions that the busiest multiprocessor issues, and more where it has too few warps to hide latency."""
        blocks = self._blocks_of_a_core
        resident = min(blocks, resident_blocks(self.target, self.threads, self._registers(self.teams))) * self.threads
        products = self.thread_rows * self.thread_columns + 2 * (self.thread_rows + self.thread_columns)
        step = self.depth * (self.team_threads * products + _MOVE_INSTRUCTIONS * (self.rows + self.columns))
        step += _STEP_INSTRUCTIONS * self.threads
        return blocks * (self.steps + _EDGE_STEPS) * step * max(1, BUSY_THREADS / resident) ** 0.5
