"""The points of a launch that one thread computes, as expressions of its place in the grid."""

from dataclasses import dataclass
from itertools import product
from math import prod

from tunespace.kit.run_time_sizes import largest, smallest
from tunespace.kit.streaming.algebra import indices
from tunespace.kit.streaming.algebra.nodes import TRUE, Node, axis
from tunespace.kit.streaming.algebra.values import substituted
from tunespace.kit.streaming.layouts.geometry import Geometry
from tunespace.kit.streaming.planning.launches import Pass
from tunespace.kit.streaming.writing.code import Code


@dataclass(frozen=True)
class Point:
    places: dict[Node, Node]
    """The value of each axis."""
    valid: dict[Node, Node]
    """For each axis, the condition that its value lies within it."""
    is_own: Node = TRUE
    """Fails in the threads beyond the last row. They repeat that row, so they may load, but they must not store."""


class Points:
    def __init__(self, geometry: Geometry, code: Code) -> None:
        self._geometry, self._tiling, layout = geometry, geometry.tiling, geometry.layout
        thread, block = axis("thread", layout.threads), axis("block", geometry.blocks)
        if self._tiling.columns_are_fastest:
            across, along = indices.digits(thread, [layout.across, layout.along])
        else:
            along, across = indices.digits(thread, [layout.along, layout.across])
        group, rank = indices.digits(block, [geometry.blocks // layout.cluster, layout.cluster])
        self.along = code.as_axis(indices.linear([(rank, layout.along), (along, 1)]), "along")
        """The thread's number among all that share its rows."""
        first = code.as_axis(indices.linear([(group, layout.across * geometry.repeats), (across, 1)]), "slot")
        slots = [indices.plus(first, repeat * layout.across) for repeat in range(geometry.repeats)]
        self.rows = [point for slot in slots for point in self._rows_of(slot, code)]

    def _rows_of(self, slot: Node, code: Code) -> list[Point]:
        tiling = self._tiling
        clamped = indices.extreme("Min", slot, indices.number(tiling.row_tiles - 1))
        digits = indices.digits(clamped, [extent for _, extent, _ in tiling.row_digits])
        tiles = dict.fromkeys(self._geometry.launch.rows, indices.number(0))
        for (each, _, worth), digit in zip(tiling.row_digits, digits, strict=True):
            tiles[each] = indices.linear([(tiles[each], 1), (code.as_axis(digit, "tile"), worth)])
        return self._in_tile(Point({}, {}, indices.below(slot, tiling.row_tiles)), tiles)

    def columns(self, row: Point, work: Pass, step: Node) -> list[Point]:
        """The points of one step along a row, in their order."""
        layout, axes = self._geometry.layout, self._tiling.columns_of(work)
        number = indices.linear([(step, layout.along * layout.cluster), (self.along, 1)])
        return self._in_tile(
            row, dict(zip(axes, indices.digits(number, [self._tiling.counts[each] for each in axes]), strict=True))
        )

    def whole_steps(self, work: Pass) -> range:
        """The steps in which no thread is near an end of its row, so that none needs a mask for that."""
        tiling, layout = self._tiling, self._geometry.layout
        outermost, *inner = tiling.columns_of(work)
        is_shifted = outermost is tiling.main and tiling.shift.high != 0
        inner_tiles, threads = prod(tiling.counts[each] for each in inner), layout.along * layout.cluster
        return range(
            -(-is_shifted * largest(inner_tiles) // threads),
            smallest(outermost.extent) // tiling.sizes[outermost] * smallest(inner_tiles) // threads,
        )

    def _in_tile(self, outer: Point, tiles: dict[Node, Node]) -> list[Point]:
        tiling, points = self._tiling, []
        for offsets in product(*(range(tiling.sizes[each]) for each in tiles)):
            own = {
                each: indices.linear([(tiles[each], tiling.sizes[each])], offset)
                for each, offset in zip(tiles, offsets, strict=True)
            }
            if tiling.main in own and tiling.shift.high:
                (shift,) = substituted([tiling.shift], outer.places | own)
                own[tiling.main] = indices.linear([(own[tiling.main], 1), (shift, -1)])
            valid = {each: indices.within(place, each.extent) for each, place in own.items()}
            points.append(Point(outer.places | own, outer.valid | valid, outer.is_own))
        return points
