"""One setting of the knobs: what it needs of the card, and how long it should take."""

from dataclasses import dataclass
from math import ceil

from tunespace.api import Contraction, Declined, Target

LANES = 4
WARP_ROWS, WARP_COLUMNS = 4, 8
"""A warp's threads are laid out so that together they read few distinct vectors from shared memory."""
_REGISTERS = 65536  # of a multiprocessor
_OTHER_REGISTERS = 32  # addresses and counters


@dataclass(frozen=True)
class Tiling:
    con: Contraction
    rows: int
    columns: int
    depth: int
    thread_rows: int
    thread_columns: int

    @property
    def threads(self) -> int:
        return self.rows // self.thread_rows * (self.columns // self.thread_columns)

    @property
    def grid(self) -> tuple[int, int, int]:
        batch, m, n, _ = self.con.extents
        return batch, ceil(m / self.rows), ceil(n / self.columns)

    @property
    def steps(self) -> int:
        return ceil(self.con.extents[3] / self.depth)

    @property
    def registers(self) -> int:
        """About how many a thread needs: its sums, two sets of factors, and its share of the next step's tiles."""
        factors, fetched = self.thread_rows + self.thread_columns, (self.rows + self.columns) * self.depth
        return self.thread_rows * self.thread_columns + 2 * factors + ceil(fetched / self.threads) + _OTHER_REGISTERS

    def allowed(self, target: Target) -> bool | Declined:
        if self.rows % (self.thread_rows * WARP_ROWS) or self.columns % (self.thread_columns * WARP_COLUMNS):
            return Declined("the tile is no whole number of warps")
        if self.threads > target.max_threads or self.registers > min(255, _REGISTERS // self.threads):
            return Declined("the block has too many threads or registers")
        if 2 * 4 * self.depth * (self.rows + self.columns + 2 * LANES) > target.max_static_shared_bytes:
            return Declined("the tiles do not fit static shared memory")
        return True

    def cost(self, target: Target) -> float:
        """Instructions that the busiest multiprocessor issues, and more where it has too few warps to hide latency."""
        batch, down, across = self.grid
        blocks = ceil(batch * down * across / target.cores)
        resident = min(blocks, _REGISTERS // (self.threads * self.registers)) * self.threads
        products = self.thread_rows * self.thread_columns + (self.thread_rows + self.thread_columns)
        step = self.depth * (self.threads * products + 3 * (self.rows + self.columns)) + 20 * self.threads
        return blocks * (self.steps + 2) * step * max(1, 256 / resident) ** 0.5
