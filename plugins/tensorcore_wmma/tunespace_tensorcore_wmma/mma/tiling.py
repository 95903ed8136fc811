"""One setting of the knobs: what it needs of the card, and how long it should take."""

from dataclasses import dataclass
from math import ceil

from tunespace.api import Contraction, Declined, Target, ir
from tunespace_tensorcore_wmma.mma.ptx import FRAGMENT, FRAGMENT_K_BYTES, VECTOR_BYTES, WARP

_REGISTERS = 65536  # of a multiprocessor
_OTHER_REGISTERS = 40  # addresses and counters
_RESERVED_BYTES = 1024  # of shared memory, for each block
_SCHEDULERS = 4
# Cycles of a multiprocessor.
_PER_PRODUCT = 4.0  # of two fragments
_PER_FRAGMENT = 4.0  # from shared memory
_PER_BYTE = 1 / 48  # from L2
_LATENCY = 700
_BARRIER = 250


@dataclass(frozen=True)
class Tiling:
    con: Contraction
    rows: int
    columns: int
    depth_bytes: int
    warp_rows: int
    warp_columns: int
    stages: int

    @property
    def depth(self) -> int:
        return self.depth_bytes // ir.bytes_of(self.con.a.dtype)

    @property
    def threads(self) -> int:
        return self.rows // self.warp_rows * (self.columns // self.warp_columns) * WARP

    @property
    def grid(self) -> tuple[int, int, int]:
        batch, m, n, _ = self.con.extents
        return batch, ceil(m / self.rows), ceil(n / self.columns)

    @property
    def steps(self) -> int:
        return ceil(self.con.extents[3] / self.depth)

    @property
    def stage_bytes(self) -> int:
        return (self.rows + self.columns) * self.depth_bytes

    @property
    def registers(self) -> int:
        """About how many a thread needs: its sums, and two sets of fragments."""
        sums, fragments = self.warp_rows * self.warp_columns // WARP, (self.warp_rows + self.warp_columns) // 2
        return sums + fragments + _OTHER_REGISTERS

    def allowed(self, target: Target) -> bool | Declined:
        if self.rows % self.warp_rows or self.columns % self.warp_columns:
            return Declined("the tile is no whole number of warps")
        if self.threads > target.max_threads or self.registers > min(255, _REGISTERS // self.threads):
            return Declined("the block has too many threads or registers")
        if min(self.rows, self.columns) * self.depth_bytes < self.threads * VECTOR_BYTES:
            return Declined("the block has more threads than an operand's tile has vectors")
        if self.stages * self.stage_bytes > target.max_shared_bytes:
            return Declined("its stages need more shared memory than the card has")
        return self.stages <= max(2, self.steps + 1) or Declined("it has more stages than K has steps")

    def cost(self, target: Target) -> float:
        """Cycles of the busiest multiprocessor."""
        batch, down, across = self.grid
        blocks = ceil(batch * down * across / target.cores)
        by_memory = (target.max_shared_bytes + _RESERVED_BYTES) // (self.stages * self.stage_bytes + _RESERVED_BYTES)
        resident = min(blocks, by_memory, _REGISTERS // (self.threads * self.registers))
        warps, slices = self.threads // WARP, self.depth_bytes // FRAGMENT_K_BYTES
        products = slices * self.rows * self.columns / FRAGMENT**2 * _PER_PRODUCT
        products *= max(1, _SCHEDULERS / (warps * resident)) * (1 + 0.5 / (warps * resident))
        fragments = slices * warps * (self.warp_rows + self.warp_columns) / FRAGMENT * _PER_FRAGMENT
        limits = products, fragments, self.stage_bytes * _PER_BYTE, _LATENCY / (self.stages - 1.5) / resident
        step = max(limits) + 0.2 * sum(limits) + _BARRIER / resident
        return blocks * (self.steps * step + (2 * _LATENCY + self.rows * self.columns / 8) / resident)
