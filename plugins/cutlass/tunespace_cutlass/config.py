"""One setting of the knobs: whether CUTLASS can run it, and how long it should take."""

from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil, gcd, prod, sqrt

from tunespace.api import Declined
from tunespace.kit import Config, ir, resident_blocks
from tunespace_cutlass.epilogue import RAW_SUMS, Epilogue
from tunespace_cutlass.problem import Conv2d, Operation, Tensor
from tunespace_cutlass.product import is_by_rows, leading_dimension
from tunespace_cutlass.templates import Math, Tile

VECTOR_BYTES = 16

_ASYNC_COPY_BYTES = 4  # the least that `cp.async` copies
_MOST_BYTES = 2**31 - 1  # in a convolution's tensor, or in the raw sums
_SUM_BYTES = 4
_MOST_EPILOGUE_ELEMENTS = 8  # that the epilogues before sm90 store at once

# The cost model's figures. Times are in cycles, and rates are those of one multiprocessor.
_MEMORY_BYTES_PER_CYCLE = 12.0
_L2_BYTES_PER_CYCLE = 48.0
_RESULTS_PER_CYCLE = 12
_LAUNCH_CYCLES = 3000
_TILE_CYCLES, _SM90_TILE_CYCLES = 2500, 500  # to start and end a tile; sm90's kernels persist from one to the next
_SM90_WARPS, _SM90_STAGES = 8, 4
_OTHER_REGISTERS = 96  # of a thread, besides its sums
_NARROW_LOAD_EXPONENT = 0.7  # loads of half the width take 2 ** 0.7 times as long
_FIXED_CHANNELS_SLOWDOWN = 1.3  # that iterator works out each address anew
_UNHIDDEN_LOAD_SHARE = 0.1
_STALL_SHARE, _STALL_DEPTH = 0.3, 32  # the time lost to waiting, with a single stage of that depth in flight
_HALVED_ALIGNMENT_SHARE = 0.2
_UNSWIZZLED_SHARE = 0.01  # only enough to rank the swizzled setting first


@dataclass(frozen=True)
class Match:
    operation: Operation
    epilogue: Epilogue | None
    """The function's epilogue, if CUTLASS can apply it itself."""
    maths: dict[str, Math]
    """The ways to multiply that the card and the numerics allow, by name."""


@dataclass(frozen=True)
class CutlassConfig(Config[Match]):
    template: str
    """The name of a way to multiply and the name of one of its tiles, as in `sm80:128x128x32/3/2x2`."""
    split_k: int
    channels: int
    """The number that a convolution's input channels are padded to with zeros, or 0 to leave them as they are."""
    folded: int
    """If 1, the pixels under a row of the filter count as one pixel's channels, so that few channels fill a step."""
    narrow_inputs: int
    """How many times the inputs' alignment is halved from the largest that is valid."""
    narrow_output: int
    """The same for the output's alignment."""
    swizzle: int

    @property
    def operation(self) -> Operation:
        return self.problem.operation

    @property
    def math(self) -> Math:
        return self.problem.maths[self.template.partition(":")[0]]

    @property
    def tile(self) -> Tile:
        return Tile.named(self.template.partition(":")[2])

    @property
    def is_finished_apart(self) -> bool:
        """Whether CUTLASS writes raw sums, for a second kernel to add up the slices and apply the epilogue."""
        if self.problem.epilogue is None or self.split_k > 1:
            return True
        return self.math.sm == 90 and self.operation.is_integer and not self.problem.epilogue.is_plain

    @property
    def epilogue(self) -> Epilogue:
        return RAW_SUMS if self.is_finished_apart or self.problem.epilogue is None else self.problem.epilogue

    @property
    def out_type(self) -> str:
        return self.operation.sum_type if self.is_finished_apart else self.operation.out.dtype

    def staged_shape(self, operand: Tensor) -> tuple[int, ...] | None:
        """The shape of the compact copy that CUTLASS reads, or None if it reads the operand where it lies."""
        if (conv := self.operation.conv) is None:
            return None
        images, rows, columns, channels = operand.shape
        if self.folded and operand is self.operation.a:
            columns = (conv.q - 1 + ceil(conv.s / conv.stride[1])) * conv.stride[1]
        shape = images, rows, columns, self.channels or channels
        return None if operand.is_compact and shape == operand.shape and not self.margin(operand) else shape

    def margin(self, operand: Tensor) -> int:
        """Columns of zeros at the left of an operand's copy.

        CUTLASS cannot pad the pixels that it takes for channels.
        """
        conv = self.operation.conv
        return conv.padding[1] if conv and self.folded and operand is self.operation.a else 0

    @cached_property
    def conv(self) -> Conv2d:
        """The convolution as it is described to CUTLASS, after padding and folding its channels."""
        assert self.operation.conv is not None
        conv = replace(self.operation.conv, c=self.channels or self.operation.conv.c)
        if not self.folded:
            return conv
        return replace(conv, w=conv.q, c=conv.s * conv.c, s=1, padding=(conv.padding[0], 0), stride=(conv.stride[0], 1))

    @property
    def image_strides(self) -> tuple[int, int, int]:
        """The strides between the pixels, the rows and the images of a convolution's A. Folded pixels overlap."""
        _, rows, columns, channels = self.staged_shape(self.operation.a) or self.operation.a.shape
        step = self.operation.conv.stride[1] if self.operation.conv and self.folded else 1
        return step * channels, columns * channels, rows * columns * channels

    @cached_property
    def alignments(self) -> tuple[int, int]:
        """The elements in one load of A and in one load of B."""
        operands = self.operation.a, self.operation.b
        a, b = (self._widest(operand.dtype, *self._granules(operand)) for operand in operands)
        return a >> self.narrow_inputs, b >> self.narrow_inputs

    @cached_property
    def out_alignment(self) -> int:
        """The elements in one store of the output."""
        tensors = [] if self.is_finished_apart else [self.operation.out, *filter(None, [self.epilogue.source])]
        granules = [self.operation.out.shape[-1], *(stride for tensor in tensors for stride in tensor.strides[:-1])]
        most = VECTOR_BYTES if self.math.sm == 90 else _MOST_EPILOGUE_ELEMENTS
        return gcd(self._widest(self.out_type, *granules), most) >> self.narrow_output

    def _granules(self, operand: Tensor) -> tuple[int, ...]:
        """The lengths and strides that an operand's alignment has to divide."""
        if self.folded:
            return self.conv.c, self.image_strides[0]
        if self.operation.conv is not None:
            return (self.channels or operand.shape[-1],)
        line = operand.shape[2] // self.split_k if is_by_rows(operand) else operand.shape[1]
        return leading_dimension(operand), operand.strides[0], line

    def _widest(self, dtype: str, *granules: int) -> int:
        return 1 if self.math.is_simt else gcd(VECTOR_BYTES // ir.bytes_of(dtype), *granules)

    @property
    def shared_bytes(self) -> int:
        return self.tile.stages * (self.tile.m + self.tile.n) * self.tile.k * ir.bytes_of(self.operation.a.dtype)

    @property
    def has_fixed_channels(self) -> bool:
        """Whether one vector holds all of a pixel's channels, so that a step of K can span several taps."""
        multistage = self.tile.stages > 2 and not self.math.is_simt
        return self.operation.kind == "fprop" and multistage and self.alignments == (self.conv.c, self.conv.c)

    def check(self) -> bool | Declined:
        operation, tile, (batch, _, _, k) = self.operation, self.tile, self.operation.extents
        least_bytes = min(self.alignments) * ir.bytes_of(operation.a.dtype)
        if not least_bytes or not self.out_alignment:
            return Declined("an alignment cannot be halved that often")
        if operation.is_integer and least_bytes < _ASYNC_COPY_BYTES:
            return Declined("8-bit operands need rows that are multiples of 4 bytes; pad them")
        if self.math.sm == 90:
            if operation.conv is not None:
                return Declined("the sm90 templates here are for products of matrices")
            if min(least_bytes, self.out_alignment * ir.bytes_of(self.out_type)) < VECTOR_BYTES:
                return Declined("TMA needs rows that are multiples of 16 bytes; pad them")
        elif self.swizzle > 1:
            return Declined("only sm90 kernels take their swizzle as an argument")
        elif self.math.sm == 80 and (tile.stages == 2) != (least_bytes < _ASYNC_COPY_BYTES):
            return Declined("two stages are for operands aligned to less than 4 bytes, and those need them")
        if self.shared_bytes > self.target.max_shared_bytes:
            return Declined("its stages need more shared memory than the card has")
        if self.split_k > 1:
            if operation.kind == "dgrad" or batch > 1:
                return Declined("a batch, or a transposed convolution, is not split along K")
            depth = self.conv.c if operation.kind == "fprop" else k
            if depth < self.split_k * tile.k or (operation.conv is None and k % self.split_k):
                return Declined("K does not split into that many slices")
        tensors = (operation.a, operation.b, operation.out) if operation.conv else ()
        sizes = [self._raw_sum_bytes, *(prod(tensor.shape) * ir.bytes_of(tensor.dtype) for tensor in tensors)]
        return max(sizes) <= _MOST_BYTES or Declined("a tensor would pass CUTLASS's limit of 2 GiB; split the batch")

    @property
    def _raw_sum_bytes(self) -> int:
        return self.is_finished_apart * self.split_k * prod(self.operation.extents[:3]) * _SUM_BYTES

    def cost(self) -> float:
        """Cycles of the busiest multiprocessor, with those of the kernels before and after CUTLASS's own."""
        operation, cores, (batch, m, n, _) = self.operation, self.target.cores, self.operation.extents
        waves = ceil(batch * ceil(m / self.tile.m) * ceil(n / self.tile.n) * self.split_k / cores)
        copies = filter(None, map(self.staged_shape, (operation.a, operation.b)))
        moved = [*(prod(shape) * ir.bytes_of(operation.a.dtype) for shape in copies), self._raw_sum_bytes]
        moving = sum(_LAUNCH_CYCLES + 2 * size / (_MEMORY_BYTES_PER_CYCLE * cores) for size in moved if size)
        halvings = self.narrow_inputs + self.narrow_output
        penalty = 1 + _HALVED_ALIGNMENT_SHARE * halvings + _UNSWIZZLED_SHARE / self.swizzle
        return (waves * self._tile_cycles(waves) + moving) * penalty

    def _tile_cycles(self, waves: int) -> float:
        tile, is_sm90, size = self.tile, self.math.sm == 90, ir.bytes_of(self.operation.a.dtype)
        depth = self.operation.extents[3]
        if self.operation.kind == "fprop":  # without fixed channels, each tap starts a new step of K
            conv = self.conv
            padded = conv.r * conv.s * ceil(conv.c / tile.k) * tile.k
            depth = depth // self.operation.a.shape[-1] * conv.c if self.has_fixed_channels else padded
        cluster_m, cluster_n = tile.spread if is_sm90 else (1, 1)
        loads = (tile.m / cluster_n + tile.n / cluster_m) * size / _L2_BYTES_PER_CYCLE
        loads *= 1 if self.math.is_simt else (VECTOR_BYTES / size / min(self.alignments)) ** _NARROW_LOAD_EXPONENT
        loads *= _FIXED_CHANNELS_SLOWDOWN if self.has_fixed_channels else 1
        # One resident block's start and epilogue hide behind another's products.
        threads = prod(tile.spread) * self.target.warp_size
        registers = tile.m * tile.n // threads + _OTHER_REGISTERS
        fitting = resident_blocks(self.target, threads, registers, self.shared_bytes)
        resident = 1 if is_sm90 else max(1, min(waves, fitting))
        warps = _SM90_WARPS if is_sm90 else resident * prod(tile.spread)
        in_flight = (tile.stages or _SM90_STAGES) - 1
        stalls = 1 + _STALL_SHARE / in_flight / resident * sqrt(_STALL_DEPTH / tile.k) + 1 / warps
        step = max(tile.m * tile.n / self.math.rate, loads) + _UNHIDDEN_LOAD_SHARE * loads
        edges = tile.m * tile.n / _RESULTS_PER_CYCLE + (_SM90_TILE_CYCLES if is_sm90 else _TILE_CYCLES)
        return ceil(depth / self.split_k / tile.k) * tile.k * step * stalls + edges / resident
