"""One setting of the knobs: how the product is cut up, and how long that should take."""

from dataclasses import dataclass
from math import ceil

from tunespace.api import Declined, Target, ir
from tunespace_cpu_tiling.gemm.problem import Problem
from tunespace_cpu_tiling.registers import lanes_of, register_count

_L2_BYTES = 384 << 10  # what a core can count on keeping
_MOST_SCRATCH_BYTES = 4 << 20
_SUM_LATENCY = 4.0  # cycles; two multiply-adds and two loads start in each


@dataclass(frozen=True)
class Blocking:
    problem: Problem
    target: Target
    rows: int
    vectors: int
    """With `rows`, the tile of sums that stays in registers."""
    panels: int
    """How many tiles wide a block of B is."""
    depth: int
    """How many steps of K it has."""
    splits: int
    """Into how many tasks M is cut. Each packs its own blocks."""
    pack: bool

    @property
    def lanes(self) -> int:
        return lanes_of(self.problem.dtype, self.target)

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @property
    def columns(self) -> int:
        return self.panels * self.width

    @property
    def column_blocks(self) -> int:
        return ceil(self.problem.extents[2] / self.columns)

    @property
    def tiles_per_task(self) -> int:
        return ceil(ceil(self.problem.extents[1] / self.rows) / self.splits)

    @property
    def tasks(self) -> int:
        return self.problem.extents[0] * self.column_blocks * self.splits

    @property
    def depth_blocks(self) -> int:
        return self.problem.extents[3] // self.depth

    @property
    def waiting_sums(self) -> int:
        """How many sums are kept in memory: a task's, if they wait for further blocks, or else one tile's."""
        return self.tiles_per_task * self.rows * self.columns if self.depth_blocks > 1 else self.rows * self.width

    def allowed(self) -> bool | Declined:
        problem, (_, m, n, _) = self.problem, self.problem.extents
        if self.rows * self.vectors + (self.vectors if self.rows > 1 else 1) + 1 > register_count(self.target):
            return Declined("the tile does not fit the registers")
        if self.rows > m or self.columns > n or (self.splits - 1) * self.tiles_per_task * self.rows >= m:
            return Declined("the block is larger than the problem")
        if not self.pack and (problem.b_strides[problem.n] != 1 or problem.con.b.dtype != problem.dtype):
            return Declined("B can be read in place only along its rows, and in the type of the sums")
        scratch = ir.bytes_of(problem.dtype) * (self.waiting_sums + self.pack * self.depth * self.columns)
        return scratch <= _MOST_SCRATCH_BYTES or Declined("a task's buffers would be larger than any cache")

    def cycles(self) -> float:
        problem, (_, m, _, k), size = self.problem, self.problem.extents, ir.bytes_of(self.problem.dtype)

        def tile(rows: int) -> float:
            sums, loads = rows * self.vectors, rows + self.vectors
            step = max(sums / 2, loads / 2, _SUM_LATENCY) + 0.06 * loads
            return k * step + (k // min(problem.run, self.depth)) * 8 + self.depth_blocks * (20 + 2 * sums)

        rows = min(m, self.tiles_per_task * self.rows)
        compute = self.panels * (
            rows // self.rows * tile(self.rows) + (tile(rows % self.rows) if rows % self.rows else 0)
        )
        block_bytes = self.depth * self.columns * size
        if block_bytes > _L2_BYTES:
            compute *= 1.25
        if self.waiting_sums * size > _L2_BYTES:
            compute *= 1 + 16 / self.depth
        along_rows = problem.b_strides[problem.n] == 1
        if self.pack:  # a short piece of each row of B leaves the prefetchers nothing to follow
            fetch = k * self.panels * self.vectors * 4.0 + (k if along_rows else self.depth_blocks * self.columns) * 24
        else:
            is_spread = problem.k_stride(problem.b_strides) * size * self.depth > 32 << 10
            fetch = (0.3 * compute + k * 24 if is_spread else 0) + k * self.panels * self.vectors * 2
        reread = rows * k * size / 24 if rows * k * size > _L2_BYTES else 0  # A, from the outer cache
        return ceil(self.tasks / self.target.cores) * (compute + fetch + reread + 200)
