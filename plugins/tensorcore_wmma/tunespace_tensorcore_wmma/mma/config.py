"""One setting of the knobs: what it needs of the card, and how long it should take."""

from dataclasses import dataclass
from math import ceil, prod

from tunespace.api import Declined
from tunespace.kit import Config, GemmProblem, ir, resident_blocks
from tunespace_tensorcore_wmma.mma.ptx import FRAGMENT, FRAGMENT_K_BYTES, VECTOR_BYTES, WARP

_OTHER_REGISTERS = 40  # of a thread, for addresses and counters
_SCHEDULERS = 4  # in a multiprocessor; each needs a warp to keep its tensor core busy

# The cost model's figures, in cycles of a multiprocessor.
_PER_PRODUCT = 4.0  # of two fragments
_PER_FRAGMENT = 4.0  # loaded from shared memory
_PER_BYTE = 1 / 48  # copied from L2
_PER_RESULT = 1 / 8
_LATENCY = 700  # of a copy from global memory
_BARRIER = 250
_BUSY_STAGES = 1.5  # of the ring; they are being read, and so hide no latency
_LONE_WARP_STALLS = 0.5  # the share of time that a warp stalls when no other can run in its place
_UNHIDDEN_SHARE = 0.2  # of each unit's time, which does not overlap with that of the slowest unit


@dataclass(frozen=True)
class MmaConfig(Config[GemmProblem]):
    """A block computes `rows` by `columns` results, and a warp a smaller tile. A stage holds `depth_bytes` of K."""

    rows: int
    columns: int
    depth_bytes: int
    stages: int
    warp_rows: int
    warp_columns: int

    @property
    def depth(self) -> int:
        return self.depth_bytes // ir.bytes_of(self.problem.a.dtype)

    @property
    def threads(self) -> int:
        return self.rows // self.warp_rows * (self.columns // self.warp_columns) * WARP

    @property
    def steps(self) -> int:
        return ceil(self.problem.extents[3] / self.depth)

    @property
    def stage_bytes(self) -> int:
        return (self.rows + self.columns) * self.depth_bytes

    @property
    def registers(self) -> int:
        """About how many registers a thread needs: for its sums, and two sets of fragments."""
        sums, fragments = self.warp_rows * self.warp_columns // WARP, (self.warp_rows + self.warp_columns) // 2
        return sums + fragments + _OTHER_REGISTERS

    def check(self) -> bool | Declined:
        if max(self.rows, self.columns) * ir.bytes_of(self.problem.a.dtype) > self.threads * VECTOR_BYTES:
            return Declined("the block has fewer threads than a row of its tile has vectors")
        if self.rows % self.warp_rows or self.columns % self.warp_columns:
            return Declined("the tile is no whole number of warps")
        if not resident_blocks(self.target, self.threads, self.registers):
            return Declined("the block has too many threads or registers")
        if min(self.rows, self.columns) * self.depth_bytes < self.threads * VECTOR_BYTES:
            return Declined("the block has more threads than an operand's tile has vectors")
        if self.stages * self.stage_bytes > self.target.max_shared_bytes:
            return Declined("its stages need more shared memory than the card has")
        return self.stages <= max(2, self.steps + 1) or Declined("it has more stages than K has steps")

    def cost(self) -> float:
        """Cycles of the busiest multiprocessor."""
        blocks = ceil(prod(self.problem.tile_grid(self.rows, self.columns)) / self.target.cores)
        fitting = resident_blocks(self.target, self.threads, self.registers, self.stages * self.stage_bytes)
        resident = min(blocks, fitting)
        warps, slices = self.threads // WARP, self.depth_bytes // FRAGMENT_K_BYTES
        products = slices * self.rows * self.columns / FRAGMENT**2 * _PER_PRODUCT
        products *= max(1, _SCHEDULERS / (warps * resident)) * (1 + _LONE_WARP_STALLS / (warps * resident))
        fragments = slices * warps * (self.warp_rows + self.warp_columns) / FRAGMENT * _PER_FRAGMENT
        limits = products, fragments, self.stage_bytes * _PER_BYTE, _LATENCY / (self.stages - _BUSY_STAGES) / resident
        step = max(limits) + _UNHIDDEN_SHARE * sum(limits) + _BARRIER / resident
        return blocks * (self.steps * step + (2 * _LATENCY + self.rows * self.columns * _PER_RESULT) / resident)
