"""One setting of the knobs: how the product is cut up, and how long that should take."""

from dataclasses import dataclass
from math import ceil, gcd

from tunespace.api import Declined
from tunespace.kit import Config
from tunespace_cpu_tiling.gemm.problem import StackedProblem

LANES = 8
VARIANTS = 4

_L1_BYTES = 24 << 10  # what a block of B can count on keeping
_L2_BYTES = 256 << 10  # and the sums
_VECTOR_BYTES = 32
_OPERAND_REGISTERS = 3  # for the magnitudes, the signs and a product

# The cost model's figures, in cycles unless they say otherwise. A vector of words takes one cycle to multiply.
_PER_STEP = 0.6  # to load a word of A
_PER_ROW = 6  # to enter and leave the loop over a block
_PER_PACKED_VECTOR = 12
_PER_PREPARED_WORD = 1.2  # of A
_PAST_CACHE = 1.3  # the slowdown when a block of B outgrows the L1 cache, or the sums the L2 cache


def shared_words(problem: StackedProblem) -> int:
    """If rows of A overlap by whole words, as a convolution's windows do, how many words can be prepared at a time.

    It is 0 if they do not.
    """
    layout, (stacks, m, _, steps) = problem.a_layout, problem.extents
    distances = [layout[axis] for axis in problem.stack + problem.gemm.m + problem.k[:-1] if axis.extent > 1]
    alignment = gcd(4 * LANES, layout.offset, problem.gemm.k[-1].extent, *distances)
    return alignment // 4 if words_reached(problem) < stacks * m * steps else 0


def words_reached(problem: StackedProblem) -> int:
    """The words from the start of A to the last that is read."""
    layout = problem.a_layout
    axes = problem.stack + problem.gemm.m + problem.k
    return (layout.offset + sum(max(0, layout[axis]) * (axis.extent - 1) for axis in axes)) // 4 + 1


@dataclass(frozen=True)
class ByteConfig(Config[StackedProblem]):
    vectors: int
    """The width of a panel of B, in vector registers."""
    depth: int
    """The words of K in a block of B. The last block may have fewer."""
    splits: int
    """Into how many tasks M is cut. Each task packs its own blocks of B."""
    share: bool
    """Whether overlapping rows of A share their prepared words. Otherwise each row gets its own."""

    @property
    def width(self) -> int:
        return self.vectors * LANES

    @property
    def panels(self) -> int:
        return ceil(self.problem.extents[2] / self.width)

    @property
    def rows(self) -> int:
        """The most rows that a task has."""
        return ceil(self.problem.extents[1] / self.splits)

    @property
    def tasks(self) -> int:
        return self.problem.extents[0] * self.splits * self.panels

    @property
    def blocks(self) -> list[tuple[int, int, int]]:
        """The whole blocks of K and then the shorter one, each as its first step, its depth and how many there are."""
        count, rest = divmod(self.problem.extents[3], self.depth)
        return [(0, self.depth, count)] + [(count * self.depth, rest, 1)] * (rest > 0)

    def check(self) -> bool | Declined:
        _, m, n, steps = self.problem.extents
        if self.width > n or self.depth > steps or (self.splits - 1) * self.rows >= m:
            return Declined("the block is larger than the problem")
        if self.share and self.problem.run % self.depth:
            return Declined("a block must lie within one run of consecutive words of A")
        return self.vectors + _OPERAND_REGISTERS <= self.target.registers or Declined(
            "a row does not fit the registers"
        )

    def cost(self) -> float:
        """Cycles of the busiest core."""
        stacks, m, _, steps = self.problem.extents
        row = steps * (self.vectors + _PER_STEP) + ceil(steps / self.depth) * (_PER_ROW + self.vectors)
        vector_bytes = self.vectors * _VECTOR_BYTES
        if self.depth * VARIANTS * vector_bytes > _L1_BYTES or self.rows * vector_bytes > _L2_BYTES:
            row *= _PAST_CACHE
        task = self.rows * row + steps * self.vectors * _PER_PACKED_VECTOR
        prepared = words_reached(self.problem) if self.share else stacks * m * steps
        return ceil(self.tasks / self.target.cores) * task + prepared * _PER_PREPARED_WORD / self.target.cores
