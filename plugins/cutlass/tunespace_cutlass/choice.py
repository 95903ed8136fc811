"""One setting of the knobs: whether CUTLASS can run it, and how long it should take."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil, gcd, prod

from tunespace.api import Declined, Target, ir
from tunespace_cutlass.epilogue import RAW_SUMS, Epilogue
from tunespace_cutlass.gemm import is_by_rows, leading_dimension
from tunespace_cutlass.problem import Problem, Tensor, Window
from tunespace_cutlass.templates import Math, Tile

VECTOR_BYTES = 16

_ASYNC_COPY_BYTES = 4
_MOST_BYTES = 2**31 - 1  # in a convolution's tensor, or in the raw sums
_BYTES_PER_CYCLE = 12.0  # from memory, for each multiprocessor
_L2_BYTES_PER_CYCLE = 48.0
_LAUNCH_CYCLES = 3000
_REGISTERS = 65536  # of a multiprocessor
_OTHER_REGISTERS = 96  # of a thread, besides its sums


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
    folded: int
    """If 1, the pixels under a row of the filter count as one pixel's channels, so that few channels fill a step."""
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
        if (window := self.problem.window) is None:
            return None
        images, rows, columns, channels = operand.shape
        if self.folded and operand is self.problem.a:
            step, taps, results = window.stride[1], window.sizes[6], window.sizes[8]
            columns = (results - 1 + ceil(taps / step)) * step
        shape = images, rows, columns, self.channels or channels
        return None if operand.is_compact and shape == operand.shape and not self.margin(operand) else shape

    def margin(self, operand: Tensor) -> int:
        """Columns of zeros at the left of its copy. CUTLASS cannot pad what it takes for channels."""
        window = self.problem.window
        return window.padding[1] if window and self.folded and operand is self.problem.a else 0

    @cached_property
    def window(self) -> Window:
        """The convolution as CUTLASS is told it."""
        window = self.problem.window
        assert window is not None
        n, h, w, c, k, r, s, p, q = window.sizes
        c = self.channels or c
        if not self.folded:
            return replace(window, sizes=(n, h, w, c, k, r, s, p, q))
        padding, stride = (window.padding[0], 0), (window.stride[0], 1)
        return Window((n, h, q, s * c, k, r, 1, p, q), padding, stride, window.dilation)

    @property
    def image_strides(self) -> tuple[int, int, int]:
        """From one pixel, row and image of a convolution's A to the next. Folded pixels overlap."""
        _, rows, columns, channels = self.staged_shape(self.problem.a) or self.problem.a.shape
        step = self.problem.window.stride[1] if self.problem.window and self.folded else 1
        return step * channels, columns * channels, rows * columns * channels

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
        if self.folded:
            yield from (self.window.sizes[3], self.image_strides[0])
        elif self.problem.window is not None:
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
            depth = self.window.sizes[3] if problem.operator == "fprop" else k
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
            channels, _, r, s = self.window.sizes[3:7]
            k = r * s * ceil(channels / tile.k) * tile.k
        elif problem.operator == "fprop":
            k = k // problem.a.shape[-1] * self.window.sizes[3]
        sharing = tile.spread if self.math.sm == 90 else (1, 1)
        loads = (tile.m / sharing[1] + tile.n / sharing[0]) * size / _L2_BYTES_PER_CYCLE
        loads *= (VECTOR_BYTES / size / min(self.alignments)) ** 0.7 if not self.math.is_simt else 1
        loads *= 1.3 if self.has_fixed_channels else 1  # it works out each address anew
        multiplies = tile.m * tile.n / self.math.rate
        waves = ceil(batch * ceil(m / tile.m) * ceil(n / tile.n) * self.split_k / cores)
        resident = min(waves, self._most_resident)
        warps = 8 if self.math.sm == 90 else resident * prod(tile.spread)
        stalls = 1 + 0.3 / ((tile.stages or 4) - 1) / resident * (32 / tile.k) ** 0.5 + 1 / warps
        steps = ceil(k / self.split_k / tile.k) * tile.k
        one_tile = steps * (max(multiplies, loads) + 0.1 * loads) * stalls
        one_tile += (tile.m * tile.n / 12 + (500 if self.math.sm == 90 else 2500)) / resident
        staged = [prod(shape) * size for x in (problem.a, problem.b) if (shape := self.staged_shape(x))]
        moved = [*staged, *([self.split_k * batch * m * n * 4] if self.is_finished_apart else [])]
        penalty = 1 + 0.2 * (self.narrow_inputs + self.narrow_output) + 0.01 / self.swizzle
        return (waves * one_tile + sum(_LAUNCH_CYCLES + 2 * x / (_BYTES_PER_CYCLE * cores) for x in moved)) * penalty

    @property
    def _most_resident(self) -> int:
        """Blocks on a multiprocessor. One's start and epilogue hide behind another's products."""
        if self.math.sm == 90:
            return 1
        registers = self.tile.m * self.tile.n + 32 * prod(self.tile.spread) * _OTHER_REGISTERS
        return max(1, min(self.target.max_shared_bytes // self.shared_bytes, _REGISTERS // registers))

    @property
    def has_fixed_channels(self) -> bool:
        """One vector holds all of a pixel's channels, so that a step can span several taps."""
        multistage = self.tile.stages > 2 and not self.math.is_simt
        return self.problem.operator == "fprop" and multistage and self.alignments == (self.window.sizes[3],) * 2
