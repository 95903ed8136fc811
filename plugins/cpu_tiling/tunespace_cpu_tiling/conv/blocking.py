"""How one convolution is cut into tasks, and a task into tiles of sums that stay in registers."""

from dataclasses import dataclass
from functools import cached_property
from math import ceil, gcd, prod

from tunespace.kit import Axes, Axis, Linear, RunTimeSize, largest, place_values, size_of, smallest
from tunespace_cpu_tiling.conv.problem import Convolution

_CONFLICTING_CHANNELS = 128  # pixels that lie a multiple of this apart compete for a few sets of the L1 cache


def even_parts(extent: int, most: int) -> list[tuple[int, int]]:
    """Cut an extent into the fewest parts of at most `most`, as equal as can be. Returns each size with its count."""
    count = ceil(extent / most)
    if isinstance(extent, RunTimeSize):  # the sizes of the parts have to be fixed, and only their counts can vary
        if smallest(extent) >= (most - 1) ** 2:
            larger = extent - count * (most - 1)
            parts = [(most, larger), (most - 1, count - larger)]
        else:
            powers = (1 << bit for bit in reversed(range((most - 1).bit_length())))
            parts = [(most, extent // most), *((size, extent % most // size % 2) for size in powers)]
        return [(size, times) for size, times in parts if 0 < size <= largest(extent) and times]
    size, larger = divmod(extent, count)
    return [(length, times) for length, times in ((size + 1, larger), (size, count - larger)) if times]


def cut_for(pixels: Axes, wanted: int) -> tuple[Axis, int]:
    """The axis to cut, and the length of its spans, for tasks of at most about `wanted` pixels.

    The axes within it have fixed extents. If its own is a run-time size, the spans are fixed in number, not in length.
    """
    inner = (size_of(pixels[position + 1 :]) for position in range(len(pixels)))
    cut, inside = next(
        (axis, size) for axis, size in zip(pixels, inner, strict=True) if smallest(size) == largest(size) <= wanted
    )
    longest = largest(cut.extent)
    length = ceil(longest / ceil(longest / (wanted // inside)))
    return cut, ceil(cut.extent / ceil(longest / length))


@dataclass(frozen=True)
class Dimension:
    """One dimension of a task's copy of the image."""

    position: int
    """Which of the image's dimensions it is."""
    unit: int
    """How far apart its elements lie in the image."""
    lowest: int
    """The least that the task's own axes add to the index into the image. It is negative if one runs backwards."""
    size: int


@dataclass(frozen=True)
class Blocking:
    """A task has one point of `outer`, a span of the pixels along `cut`, and a block of the output channels."""

    conv: Convolution
    lanes: int
    vectors: int
    rows: int
    """The most pixels that a tile can have."""
    cut: Axis
    length: int
    splits: int
    depth: int
    """Input channels in a chunk. All the task's tiles go through one chunk before the next."""
    copies: bool

    @property
    def width(self) -> int:
        """The output channels of a tile, and of a panel of the weight."""
        return self.vectors * self.lanes

    @property
    def all_panels(self) -> int:
        return ceil(self.conv.outputs.extent / self.width)

    @property
    def panels(self) -> int:
        return ceil(self.all_panels / self.splits)

    @property
    def blocks(self) -> int:
        return ceil(self.all_panels / self.panels)

    @property
    def chunks(self) -> int:
        return self.conv.channels.extent // self.depth if self.conv.channels else 1

    @property
    def spans(self) -> int:
        return ceil(largest(self.cut.extent) / largest(self.length))

    @cached_property
    def outer(self) -> Axes:
        return self.conv.stack + self.conv.pixels[: self.conv.pixels.index(self.cut)]

    @cached_property
    def pixels(self) -> dict[Axis, int]:
        """The task's own axes of pixels, with their lengths."""
        inner = self.conv.pixels[self.conv.pixels.index(self.cut) + 1 :]
        return {self.cut: self.length, **{axis: axis.extent for axis in inner}}

    @cached_property
    def steps(self) -> dict[Axis, int]:
        """The loops over one chunk, with their lengths."""
        return {axis: self.depth if axis is self.conv.channels else axis.extent for axis in self.conv.loops}

    @property
    def tasks(self) -> int:
        return self.blocks * size_of(self.outer) * self.spans

    @cached_property
    def tile_parts(self) -> dict[Axis, list[tuple[int, int]]]:
        """For each axis of the task's pixels: the tiles' sizes along it, with their counts. Short lines share tiles."""
        parts, room = {}, self.rows
        for axis, length in reversed(self.pixels.items()):
            parts[axis], room = even_parts(length, room), max(1, room // largest(length))
        return dict(reversed(parts.items()))

    @property
    def tiles(self) -> int:
        counts = zip(self.pixels.values(), self.tile_parts.values(), strict=True)
        return prod(ceil(largest(length) / parts[0][0]) for length, parts in counts)

    @cached_property
    def finishes_tiles(self) -> bool:
        """Whether each tile's results are stored at once. Otherwise they wait, to be transposed or cut to size."""
        outputs = self.conv.outputs
        is_whole = outputs.extent % self.width == 0
        return is_whole and all(stride in (0, 1) for stride in self.conv.finish.strides[outputs])

    @property
    def keeps_sums(self) -> bool:
        """Whether all the task's sums are in memory at once, and not just one tile's."""
        return self.chunks > 1 or not self.finishes_tiles

    @cached_property
    def sums_shape(self) -> list[int]:
        """The sums are `[pixels..., column]`. One more vector in a row keeps rows from meeting in the L1 cache."""
        if not self.keeps_sums:
            return [*(parts[0][0] for parts in self.tile_parts.values()), self.width]
        columns = self.panels * self.width
        return [*map(largest, self.pixels.values()), columns + self.lanes * (columns % (8 * self.lanes) == 0)]

    @cached_property
    def sums_strides(self) -> dict[Axis, int]:
        return dict(zip(self.pixels, place_values(self.sums_shape), strict=False))

    @cached_property
    def dimensions(self) -> list[Dimension]:
        """The dimensions of the task's copy of one chunk of the image, outermost first."""
        lengths, found = self.pixels | self.steps, []
        for position, place in enumerate(self.conv.places):
            if unit := gcd(*(place[axis] for axis in lengths)):
                reach = [place[axis] * (length - 1) for axis, length in lengths.items()]
                lowest = sum(min(each, 0) for each in reach)
                found.append(Dimension(position, unit, lowest, sum(map(abs, reach)) // unit + 1))
        side = 1 if self.conv.has_inner_channels else -1
        return sorted(found, key=lambda dimension: side * self._has_channels(dimension))

    @cached_property
    def copy_shape(self) -> list[int]:
        shape = [largest(dimension.size) for dimension in self.dimensions]
        if self.conv.has_inner_channels and shape[-1] % _CONFLICTING_CHANNELS == 0:
            shape[-1] += self.lanes
        return shape

    @cached_property
    def layout(self) -> Linear:
        """How the task's own axes move through what its tiles read: the copy, or else the image itself."""
        if not self.copies:
            return self.conv.layout
        factors, offset = dict[Axis, int](), 0
        for dimension, step in zip(self.dimensions, place_values(self.copy_shape), strict=True):
            place = self.conv.places[dimension.position]
            factors |= {axis: place[axis] // dimension.unit * step for axis in self.pixels | self.steps if place[axis]}
            offset -= dimension.lowest // dimension.unit * step
        return Linear(factors, offset)

    def _has_channels(self, dimension: Dimension) -> bool:
        return self.conv.channels is not None and self.conv.places[dimension.position][self.conv.channels] != 0
