"""A layout, and which points of a launch it gives to which thread.

A thread computes a small box of points at a time, its *tile*. Neighbouring elements of a tile move as vectors, so a
tile of 8 by 8 transposes in registers, and a tile of windows loads each element once.
"""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import prod

from tunespace.kit.run_time_sizes import largest
from tunespace.kit.streaming.algebra import indices
from tunespace.kit.streaming.algebra.nodes import Node
from tunespace.kit.streaming.layouts.accesses import Access, axis_order, largest_first
from tunespace.kit.streaming.planning.axes import Axes
from tunespace.kit.streaming.planning.launches import Launch, Pass

WARP = 32


@dataclass(frozen=True)
class Tile:
    sizes: tuple[tuple[str, int], ...] = ()
    """The names of some axes, each with the tile's size along it. The first is the *main* axis."""
    side_by_side: int = 0
    """If not 0, only this many neighbouring threads go along the main axis, and the next go along the second."""

    @property
    def points(self) -> int:
        return prod(size for _, size in self.sizes)

    def __str__(self) -> str:
        sizes = " ".join(f"{name}={size}" for name, size in self.sizes) or "one point"
        return f"{sizes}, {self.side_by_side} side by side" if self.side_by_side else sizes


@dataclass(frozen=True)
class Layout:
    tile: Tile
    along: int
    """The threads of a block that share a row."""
    across: int
    """The threads of a block that have different rows."""
    hold: bool = True
    """If true, a thread's columns are unrolled, and what a later pass needs again stays in registers."""
    batch: int = 1
    """How many tiles a thread loads at once: of further rows with `hold`, and otherwise in each turn of its loop."""
    cluster: int = 1
    """The blocks that share a row within one launch."""
    parts: int = 1
    """The parts into which a row is cut, with a launch for each pass."""

    @property
    def threads(self) -> int:
        return self.along * self.across

    @property
    def has_own_rows(self) -> bool:
        """Whether each thread computes whole rows, without a loop."""
        return self.hold and self.along * self.cluster == 1


@dataclass(frozen=True, eq=False)
class Tiling:
    """A launch cut into tiles."""

    launch: Launch
    tile: Tile
    has_own_rows: bool

    @cached_property
    def _tiled(self) -> list[tuple[Node, int]]:
        named = {each.detail: each for each in self.launch.axes}
        tiled = ((named[name], size) for name, size in self.tile.sizes if name in named)
        return [(each, min(size, largest(each.extent))) for each, size in tiled]

    @cached_property
    def sizes(self) -> dict[Node, int]:
        return dict.fromkeys(self.launch.axes, 1) | dict(self._tiled)

    @cached_property
    def main(self) -> Node | None:
        return self._tiled[0][0] if self._tiled else None

    @cached_property
    def order(self) -> Axes:
        return axis_order(self.launch, self.has_own_rows)

    @cached_property
    def lead(self) -> Access | None:
        """The access with whose vectors the tiles line up."""
        return next(
            (each for each in largest_first(self.launch) if self.main and each.even_strides.get(self.main) == 1), None
        )

    @cached_property
    def shift(self) -> Node:
        """How far before the main axis its first tile starts, so that ragged rows still have aligned vectors."""
        if self.main is None or self.lead is None or self.lead.address.load_depth:
            return indices.number(0)
        size, is_row = self.sizes[self.main], self.main in self.launch.rows
        shift = indices.remainder(indices.linear([(self.lead.address, 1), (self.main, -1)]), size)
        is_vector = size < largest(self.main.extent) and size.bit_count() == 1
        return (
            shift
            if is_vector and shift.variables <= set(self.launch.rows if is_row else self.launch.axes)
            else indices.number(0)
        )

    @cached_property
    def counts(self) -> dict[Node, int]:
        """The tiles along each axis."""
        return {
            each: -(-(each.extent + largest(self.shift.high) * (each is self.main)) // size)
            for each, size in self.sizes.items()
        }

    @cached_property
    def row_digits(self) -> list[tuple[Node, int, int]]:
        """The digits of a row tile's number, from the slowest. Each has an axis, its extent, and its worth in tiles."""
        rows, near = [each for each in self.order if each in self.launch.rows], self.tile.side_by_side
        if not near:
            return [(each, self.counts[each], 1) for each in rows]
        (main, _), (second, _) = self._tiled[:2]
        outer = [(each, self.counts[each], 1) for each in rows if each not in (main, second)]
        return [*outer, (main, -(-self.counts[main] // near), near), (second, self.counts[second], 1), (main, near, 1)]

    @cached_property
    def row_tiles(self) -> int:
        return prod(extent for _, extent, _ in self.row_digits)

    @cached_property
    def columns_are_fastest(self) -> bool:
        """Whether neighbouring threads should share a row, because their tiles are then neighbours in memory."""
        return next((each not in self.launch.rows for each in reversed(self.order) if self.counts[each] != 1), False)

    def columns_of(self, work: Pass) -> list[Node]:
        return [each for each in self.order if each in work.columns]

    def column_tiles(self, work: Pass) -> int:
        return largest(prod(self.counts[each] for each in work.columns))


tiling_of = lru_cache(maxsize=1024)(Tiling)


class Geometry:
    """A launch in a layout."""

    def __init__(self, launch: Launch, layout: Layout) -> None:
        self.launch, self.layout = launch, layout
        self.tiling = tiling_of(launch, layout.tile, layout.has_own_rows)
        self.repeats = layout.batch if layout.hold else 1
        """The row tiles of one thread."""
        self.blocks = -(-self.tiling.row_tiles // (layout.across * self.repeats)) * layout.cluster
        self.rows_per_thread = self.repeats * prod(self.tiling.sizes[each] for each in launch.rows)
        self.spacing = 1 if self.tiling.columns_are_fastest else layout.across
        """The distance between the numbers of two threads that share a row."""
        self.sharing_in_warp = max(1, min(layout.along, WARP // self.spacing))
        """The threads of one warp that share a row."""

    def steps(self, work: Pass) -> int:
        """The column tiles of one thread."""
        return -(-self.tiling.column_tiles(work) // (self.layout.along * self.layout.cluster))

    def exchanged(self, totals: int) -> int:
        """The elements of shared memory through which threads combine this many totals each."""
        groups, cluster = self.layout.along // self.sharing_in_warp, self.layout.cluster
        return totals * self.layout.across * (groups * (groups > 1) + cluster * (cluster > 1))
