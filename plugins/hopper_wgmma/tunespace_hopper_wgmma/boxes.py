"""Several axes covered by boxes, such as a convolution's pixels by the rows of its tiles."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import prod

from tunespace.kit import Axes, largest
from tunespace_hopper_wgmma.arrays import ceil_div

MAX_SIDE = 256
"""The most elements that a box of TMA may span along one dimension, with those that it steps over."""

_WASTE_OF_A_RUN = 8  # a run of contiguous results costs about as much as this many more of them


@dataclass(frozen=True)
class Boxes:
    """Each box takes `capacity` positions, of which the first `size` are its points, with the last axis innermost."""

    axes: Axes
    sides: tuple[int, ...]
    capacity: int

    @cached_property
    def size(self) -> int:
        return prod(self.sides)

    @cached_property
    def counts(self) -> list[int]:
        """How many boxes cover each axis."""
        return [ceil_div(axis.extent, side) for axis, side in zip(self.axes, self.sides, strict=True)]

    @cached_property
    def count(self) -> int:
        return prod(self.counts)

    @property
    def is_divisible(self) -> bool:
        """Whether each aligned half of a box, each quarter and so on is a box too."""
        return self.size == self.capacity and (self.size.bit_count() == 1 or self.sides[-1] == self.size)

    def leading(self, points: int) -> tuple[int, ...]:
        """The sides of the box that the first `points` of a box form."""
        sides = []
        for side in reversed(self.sides):
            sides.append(min(side, points))
            points //= sides[-1]
        return tuple(reversed(sides))

    def keeps_together(self, points: int) -> bool:
        """Whether each aligned group of that many positions is an aligned group of the axes' own row-major order."""
        whole = 1
        for axis, side in zip(reversed(self.axes), reversed(self.sides), strict=True):
            if side != axis.extent:
                return whole * side % points == whole * axis.extent % points == 0
            whole *= side
        return whole % points == 0


def lines(axes: Axes, length: int) -> Boxes:
    """Boxes that reach along the last axis only."""
    return Boxes(axes, (*[1] * (len(axes) - 1), length), length)


def fewest_boxes(axes: Axes, steps: tuple[int, ...], capacity: int) -> Boxes | None:
    """The fewest boxes whose sides are powers of two. `steps` says how far each axis moves in the tensor."""
    sides = _best_sides(tuple(largest(axis.extent) for axis in axes), steps, capacity, with_long_runs=False)
    return None if sides is None else Boxes(axes, sides, capacity)


def boxes_with_long_runs(axes: Axes, steps: tuple[int, ...], capacity: int) -> Boxes | None:
    """Boxes of any sides, which need not fill their capacity, for results that are contiguous along these axes."""
    sides = _best_sides(tuple(largest(axis.extent) for axis in axes), steps, capacity, with_long_runs=True)
    return None if sides is None else Boxes(axes, sides, capacity)


@lru_cache(maxsize=256)
def _best_sides(
    extents: tuple[int, ...], steps: tuple[int, ...], capacity: int, *, with_long_runs: bool
) -> tuple[int, ...] | None:
    def choices(depth: int, room: int) -> Iterator[tuple[int, ...]]:
        """The sides of the first `depth` axes, for boxes of at most `room` points."""
        if not depth:
            yield from [()] if with_long_runs or room == 1 else []
            return
        extent, most = extents[depth - 1], min(room, MAX_SIDE // steps[depth - 1])
        sides = {1 << i for i in range(most.bit_length())}
        if with_long_runs:
            most = min(most, extent)
            even = {ceil_div(extent, ceil_div(extent, side)) for side in range(1, most + 1)}
            sides = {most} if depth == 1 else even | {side for side in sides if side <= most}
        for side in sorted(sides, reverse=True):
            yield from ((*outer, side) for outer in choices(depth - 1, room // side))

    def cost(sides: tuple[int, ...]) -> float:
        count, run = prod(map(ceil_div, extents, sides)), 1
        for extent, side in zip(reversed(extents), reversed(sides), strict=True):
            run *= side
            if side != extent:
                break
        return count * (1 + (1 + bool(run % 4)) * _WASTE_OF_A_RUN / run) if with_long_runs else count

    return min(choices(len(extents), capacity), key=cost, default=None)
