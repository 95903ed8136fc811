"""Copies of an operand that TMA can address, for one that it cannot, and how a first launch makes them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from tvm import tirx
from tvm.ir import Expr, Var

from tunespace.api import Preparation
from tunespace.kit import Axes, Axis, Linear, common_divisor, coordinates, even_run, ir, largest, size_of, unravel
from tunespace_hopper_wgmma.arrays import Array, Dimension, Packing, along, ceil_div, expression_of, leaves, new_axis

THREADS = 256
_SECTOR_BYTES = 32
_FEW_VECTORS = 4
_TURNS = 4  # rows that a thread copies, where it takes some arithmetic to find its columns
_ENOUGH_THREADS = 1 << 17  # to fill a card


def gathered(array: Array, rows: Axes, columns: Axes) -> Array:
    """A copy with an element for each value of the axes. Overlapping windows are repeated, and padding is stored."""
    moving = tuple(axis for axis in rows if any(dimension.index[axis] for dimension in array.dimensions))
    packing = Packing(array, moving, columns)
    dimensions = (Dimension(along(axis), axis.extent, stride) for axis, stride in packing.strides.items())
    return Array(packing, array.dtype, tuple(dimensions))


def in_memory_order(array: Array, axes: Axes) -> Axes:
    return tuple(sorted(axes, key=lambda axis: -largest(abs(array.layout[axis]))))


def channels_last(image: Array, channels: Dimension, width: int = 0, padded: Dimension | None = None) -> Array:
    """A copy of the pixels that are read, with the dimension `channels` innermost and `width` long, if that is given.

    The dimension `padded` comes next to the channels, and has its zeros stored, so that it needs no guard.
    """
    own: dict[Dimension, Axis] = {}
    read, starts = [], {}
    for dimension in image.dimensions:
        low, high = dimension.index.bounds
        if dimension is not padded:
            low, high = (min(max(end, 0), dimension.extent - 1) for end in (low, high))
        own[dimension] = axis = new_axis(width if width and dimension is channels else high - low + 1)
        starts[dimension], index = low, along(axis, offset=low)
        read.append(Dimension(index, dimension.extent, dimension.stride, leaves(index, dimension.extent)))
    original = Array(image.source, image.dtype, tuple(read))
    original = original.only_where(along(own[channels]), channels.index.bounds[1] + 1 - starts[channels])
    last = [channels] if padded is None else [padded, channels]
    order = [*(own[each] for each in image.dimensions if each not in last), *map(own.__getitem__, last)]
    column_count = len(last) if own[channels].extent % image.lanes else 1
    packing = Packing(original, tuple(order[:-column_count]), tuple(order[-column_count:]))
    dimensions = (
        Dimension(
            Linear(each.index.factors, each.index.offset - starts[each]),
            axis.extent,
            packing.strides[axis],
            each.is_guarded and each is not padded,
        )
        for each, axis in own.items()
    )
    return Array(packing, image.dtype, tuple(dimensions))


def prepared(packing: Packing, parameters: Sequence[Var]) -> Preparation:
    """The copy of a constant, made once and ahead of the calls instead of by a first launch."""
    original, width = packing.original, size_of(packing.columns)

    def element(row: Expr, column: Expr) -> Expr:
        at = coordinates(packing.rows, row) | coordinates(packing.columns, column)
        indices = [original.layout, *(guard.index for guard in original.guards)]
        offset, *guarded = ir.substitute_cast(list(map(expression_of, indices)), at)
        inside = [tirx.And(i >= 0, i < guard.extent) for i, guard in zip(guarded, original.guards, strict=True)]
        value = tirx.BufferLoad(original.source, unravel(offset, ir.shape_of(original.source)))
        return tirx.if_then_else(ir.all_of([column < width, *inside]), value, tirx.const(0, original.dtype))

    return Preparation.of(parameters, original.source, (size_of(packing.rows), packing.pitch), element)


@dataclass(frozen=True)
class PackingJob:
    """How the threads of the first launch share one packing. Each writes the same vector of a few rows."""

    packing: Packing

    @property
    def vectors(self) -> int:
        return self.packing.pitch // self.packing.original.lanes

    @cached_property
    def run(self) -> int:
        """How many neighbouring rows one load brings."""
        return self._loaded_together(self.packing.rows) if self.width == 1 else 1

    @cached_property
    def width(self) -> int:
        """How many neighbouring columns one load brings."""
        return self._loaded_together(self.packing.columns)

    def _loaded_together(self, axes: Axes) -> int:
        original = self.packing.original
        run = even_run(tuple(axis for axis in axes if axis.extent != 1), original.layout)
        while any(map(original.is_guarded_along, run)):
            run = run[1:]
        if not run or original.layout[run[-1]] != 1:
            return 1
        others = [factor for axis, factor in original.layout.factors.items() if axis not in run and axis.extent != 1]
        return common_divisor(original.lanes, size_of(run), original.layout.offset, *others)

    @cached_property
    def lanes_down(self) -> int:
        """How many neighbouring threads take neighbouring rows, so that a warp reads and writes whole sectors."""
        original, rows, columns = self.packing.original, self.packing.rows, self.packing.columns
        next_vector = unravel(original.lanes, [largest(axis.extent) for axis in columns])
        across = sum(original.layout[axis] * place for axis, place in zip(columns, next_vector, strict=True))
        down = next((original.layout[axis] for axis in reversed(rows) if axis.extent != 1), None)
        is_narrow = largest(self.vectors) <= _FEW_VECTORS and self.run == 1  # a warp then spans several rows anyway
        is_across_nearer = down is None or largest(abs(down)) >= largest(abs(across))
        if is_narrow or original.layout[columns[-1]] == 1 or is_across_nearer:
            return 1
        return min(16, max(4, _SECTOR_BYTES // (self.run * original.element_bytes)))

    @property
    def turns(self) -> int:
        is_large = largest(size_of(self.packing.rows) * self.vectors) >= _TURNS * _ENOUGH_THREADS
        return _TURNS if self.run == 1 and is_large else 1

    @property
    def blocks(self) -> int:
        bands = ceil_div(size_of(self.packing.rows), self.run * self.lanes_down * self.turns)
        return ceil_div(bands * self.lanes_down * self.vectors, THREADS)
