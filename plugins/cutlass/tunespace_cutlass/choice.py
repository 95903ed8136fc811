"""One setting of the knobs: whether CUTLASS can run it, and how long it should take."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from math import ceil, gcd, prod

from tunespace.api import Declined, Target, ir
from tunespace_cutlass.epilogue import RAW_SUMS, Epilogue
from tunespace_cutlass.gemm import is_by_rows, leading_dimension
from tunespace_cutlass.problem import Problem, Tensor
from tunespace_cutlass.templates import Math, Tile

VECTOR_BYTES = 16

_ASYNC_COPY_BYTES = 4
_MOST_BYTES = 2**31 - 1  # in a convolution's tensor, or in the raw sums
_BYTES_PER_CYCLE = 12.0  # from memory, for each multiprocessor
_L2_BYTES_PER_CYCLE = 48.0
_LAUNCH_CYCLES = 3000


@dataclass(frozen=True)
class Choice:
    problem: Problem
    fusable: Epilogue | None
    target: Target
    math: Math
    tile: Tile
    split_k: int
    channels: int
    """A convolution's input channels, which are padded with zeros if this is more; otherwise 0."""
    narrow_inputs: int
    narrow_output: int
    """How many times each alignment is halved from the largest that is valid."""
    swizzle: int

    @property
    def is_finished_apart(self) -> bool:
        """CUTLASS writes raw sums, and a second kernel adds up the slices and applies the epilogue."""
        if self.fusable is None or self.split_k > 1:
            return True
        return self.math.sm == 90 and self.problem.is_integer and not self.fusable.is_plain

    @property
    def epilogue(self) -> Epilogue:
        return RAW_SUMS if self.is_finished_apart or self.fusable is None else self.fusable

    @property
    def out_type(self) -> str:
        return self.problem.sum_type if self.is_finished_apart else self.problem.out.dtype

    def staged_shape(self, operand: Tensor) -> tuple[int, ...] | None:
        """That of the compact copy that CUTLASS reads, if it cannot read the operand where it lies."""
        shape = (*operand.shape[:-1], self.channels or operand.shape[-1])
        return None if self.problem.window is None or (operand.is_compact and shape == operand.shape) else shape

    @cached_property
    def alignments(self) -> tuple[int, int]:
        """Of A and B, in elements."""
        a, b = (
            self._widest(x.dtype, *self._granules(x)) >> self.narrow_inputs for x in (self.problem.a, self.problem.b)
        )
        return a, b

    @cached_property
    def out_alignment(self) -> int:
        tensors = [] if self.is_finished_apart else [self.problem.out, *filter(None, [self.epilogue.source])]
        granules = [self.problem.out.shape[-1], *(n for x in tensors for n in (x.strides or ())[:-1])]
        most = VECTOR_BYTES if self.math.sm == 90 else 8  # elements; the older epilogues take no more
        return gcd(self._widest(self.out_type, *granules), most) >> self.narrow_output

    def _granules(self, operand: Tensor) -> Iterator[int]:
        if self.problem.window is not None:
            yield self.channels or operand.shape[-1]
        else:
            yield from (leading_dimension(operand), (operand.strides or (0,))[0])
            yield operand.shape[2] // self.split_k if is_by_rows(operand) else operand.shape[1]

    def _widest(self, dtype: str, *granules: int) -> int:
        return 1 if self.math.is_simt else gcd(VECTOR_BYTES // ir.bytes_of(dtype), *granules)

    @property
    def shared_bytes(self) -> int:
        return self.tile.stages * (self.tile.m + self.tile.n) * self.tile.k * ir.bytes_of(self.problem.a.dtype)

    def allowed(self) -> bool | Declined:
        problem, tile, (batch, m, n, k) = self.problem, self.tile, self.problem.extents
        least_bytes = min(self.alignments) * ir.bytes_of(problem.a.dtype)
        if not least_bytes or not self.out_alignment:
            return Declined("an alignment cannot be halved that often")
        if self.math.sm == 90:
            if problem.window is not None:
                return Declined("the sm90 templates here are for products of matrices")
            if min(least_bytes, self.out_alignment * ir.bytes_of(self.out_type)) < VECTOR_BYTES:
                return Declined("TMA needs rows that are multiples of 16 bytes; pad them")
        elif self.math.sm == 80 and (tile.stages == 2) != (least_bytes < _ASYNC_COPY_BYTES):
            if problem.is_integer:
                return Declined("8-bit operands need rows that are multiples of 4 bytes; pad them")
            return Declined("two stages are for operands aligned to less than 4 bytes, and those need them")
        if problem.is_integer and least_bytes < _ASYNC_COPY_BYTES:
            return Declined("8-bit operands need rows that are multiples of 4 bytes; pad them")
        if self.shared_bytes > self.target.max_shared_bytes:
            return Declined("its stages need more shared memory than the card has")
        if self.split_k > 1:
            if problem.operator == "dgrad" or batch > 1:
                return Declined("a batch, or a transposed convolution, is not split along K")
            depth = (self.channels or problem.a.shape[-1]) if problem.operator == "fprop" else k
            if depth < self.split_k * tile.k or (problem.window is None and k % self.split_k):
                return Declined("K does not split into that many slices")
        tensors = [prod(x.shape) * ir.bytes_of(x.dtype) for x in (problem.a, problem.b, problem.out) if problem.window]
        if max([self.is_finished_apart * self.split_k * batch * m * n * 4, *tensors]) > _MOST_BYTES:
            return Declined("a tensor would pass CUTLASS's limit of 2 GiB; split the batch")
        return True

    def cycles(self) -> float:
        problem, tile, cores, (batch, m, n, k) = self.problem, self.tile, self.target.cores, self.problem.extents
        size = ir.bytes_of(problem.a.dtype)
        if problem.operator == "fprop" and not self.has_fixed_channels:  # each tap starts a new step
            channels = self.channels or problem.a.shape[-1]
            k = k // problem.a.shape[-1] * ceil(channels / tile.k) * tile.k
        sharing = tile.spread if self.math.sm == 90 else (1, 1)
        loads = (tile.m / sharing[1] + tile.n / sharing[0]) * size / _L2_BYTES_PER_CYCLE
        loads *= (VECTOR_BYTES / size / min(self.alignments)) ** 0.7 if not self.math.is_simt else 1
        multiplies = tile.m * tile.n / self.math.rate
        stalls = 1 + 0.3 / ((tile.stages or 4) - 1) * (32 / tile.k) ** 0.5
        steps = ceil(k / self.split_k / tile.k) * tile.k
        one_tile = steps * (max(multiplies, loads) + 0.1 * loads) * stalls + tile.m * tile.n / 12 + 500
        waves = ceil(batch * ceil(m / tile.m) * ceil(n / tile.n) * self.split_k / cores)
        staged = [prod(shape) * size for x in (problem.a, problem.b) if (shape := self.staged_shape(x))]
        moved = [*staged, *([self.split_k * batch * m * n * 4] if self.is_finished_apart else [])]
        penalty = 1 + 0.2 * (self.narrow_inputs + self.narrow_output) + 0.01 / self.swizzle
        return (waves * one_tile + sum(_LAUNCH_CYCLES + 2 * x / (_BYTES_PER_CYCLE * cores) for x in moved)) * penalty

    @property
    def has_fixed_channels(self) -> bool:
        """One vector holds all of a pixel's channels, so that a step can span several taps."""
        channels = self.channels or self.problem.a.shape[-1]
        multistage = self.tile.stages > 2 and not self.math.is_simt
        return self.problem.operator == "fprop" and multistage and self.alignments == (channels, channels)
