"""The layouts that are worth offering for a launch."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import product
from math import gcd

from tunespace.api import Target
from tunespace.kit import ir
from tunespace.kit.run_time_sizes import largest
from tunespace.kit.streaming.algebra.nodes import Node, loads_in
from tunespace.kit.streaming.layouts.accesses import VECTOR_BYTES, Access, axis_order, bytes_moved, largest_first
from tunespace.kit.streaming.layouts.cost import cycles, small_launch_cycles
from tunespace.kit.streaming.layouts.geometry import WARP, Geometry, Layout, Tile, tiling_of
from tunespace.kit.streaming.planning.largest import at_its_largest
from tunespace.kit.streaming.planning.launches import Launch, Pass
from tunespace.kit.streaming.planning.parts import axis_to_cut, in_parts
from tunespace.kit.streaming.planning.stages import size_of

# The compiler's time grows with the points that are unrolled, and so does the need for registers.
LONGEST_OWN_ROW = 64
_MOST_OWN_POINTS, _MOST_TILE_POINTS, _MOST_HELD_POINTS, _MOST_BATCH_POINTS = 256, 64, 80, 40
_MOST_FILTER_POINTS = 800  # each is a single instruction
_LONGEST_WHOLE_AXIS = 16  # an axis up to this long may lie within one tile, whatever its length
_ALWAYS_WHOLE_AXIS = 4
_POWERS = tuple(2**n for n in range(11))


def longest_row(launch: Launch) -> int:
    return max(largest(size_of(each.columns)) for each in launch.passes)


def is_filter(launch: Launch) -> bool:
    """Whether a launch sums products of two tensors, as a depthwise convolution does, so that a tile reuses both."""
    sums = [each for each in launch.passes if each.folds]
    if len(sums) != 1 or len(sums[0].folds) != 1 or (term := sums[0].folds[0].term).operation != "Mul":
        return False
    return len({node.detail for node in loads_in([term]) if not node.variables.isdisjoint(sums[0].columns)}) > 1


@lru_cache(maxsize=64)
def layouts_for(launch: Launch, target: Target) -> list[Layout]:
    layouts = [*_with_own_rows(launch), *_with_shared_rows(launch, target)]
    return [layout for layout in dict.fromkeys(layouts) if _fits(launch, layout, target)]


@lru_cache(maxsize=64)
def best_layout(launch: Launch, target: Target) -> Layout:
    fixed = at_its_largest(launch)
    return min(layouts_for(fixed, target), key=lambda layout: estimate(fixed, layout, target))


def laid_out(launch: Launch, layout: Layout, target: Target) -> list[Geometry]:
    """The kernels of a launch in a layout. Those that follow the sweeps over its parts get their own best layouts."""
    found = _geometries(launch, layout)
    if layout.parts > 1:
        parts = in_parts(launch, layout.parts)
        for later in filter(None, (parts.combining, parts.elementwise)):
            found += laid_out(later, best_layout(later, target), target)
    return found


def estimate(launch: Launch, layout: Layout, target: Target) -> float:
    total = sum(cycles(geometry, target) for geometry in _geometries(launch, layout))
    if layout.parts > 1:
        parts = in_parts(launch, layout.parts)
        if parts.combining is not None:  # it is small, and choosing its layout for each number of parts is slow
            total += small_launch_cycles(parts.combining, target)
        if parts.elementwise is not None:
            total += estimate(parts.elementwise, best_layout(parts.elementwise, target), target)
    return total


def _geometries(launch: Launch, layout: Layout) -> list[Geometry]:
    sweeps = [launch] if layout.parts == 1 else in_parts(launch, layout.parts).sweeps
    return [Geometry(sweep, layout) for sweep in sweeps]


def _fits(launch: Launch, layout: Layout, target: Target) -> bool:
    def shared_bytes(geometry: Geometry, work: Pass) -> int:
        tiles = 1 if not work.is_scan else geometry.steps(work) if layout.hold else 2 * layout.batch
        elements = geometry.exchanged(geometry.rows_per_thread * tiles)
        return sum(elements * ir.bytes_of(fold.term.dtype) + VECTOR_BYTES for fold in work.folds)

    needs = (sum(shared_bytes(each, work) for work in each.launch.passes) for each in _geometries(launch, layout))
    return layout.threads <= target.max_threads and max(needs) <= target.max_static_shared_bytes


def _vector_length(launch: Launch) -> int:
    """The elements of the narrowest of the large tensors in one vector."""
    accesses = largest_first(launch)
    return VECTOR_BYTES // min(each.tensor.element_bytes for each in accesses if each.points * 16 >= accesses[0].points)


def _sizes_along(each: Node, longest: int) -> list[int]:
    powers = [size for size in _POWERS if size <= min(longest, each.extent)]
    if each.extent > _LONGEST_WHOLE_AXIS:
        return powers
    # Neighbouring threads that split a very short axis would store pieces of a few bytes.
    return [
        size for size in powers if each.extent % size == 0 and size < each.extent and each.extent > _ALWAYS_WHOLE_AXIS
    ] + [each.extent]


def _large_accesses(launch: Launch) -> list[Access]:
    return [access for access in largest_first(launch) if access.bytes * 16 >= bytes_moved(launch)]


def _interleaved_axes(launch: Launch) -> list[Node]:
    """The very short axes that lie within a vector, as the two of a pixel shuffle do, if a large tensor has any."""
    longest = _vector_length(launch)
    short = [each for each in launch.rows if each.extent <= _ALWAYS_WHOLE_AXIS]

    def within_vectors(accesses: list[Access]) -> list[Node]:
        return [each for each in short if any(access.strides.get(each, longest) < longest for access in accesses)]

    return within_vectors(largest_first(launch)) if within_vectors(_large_accesses(launch)) else []


def _own_tiles(launch: Launch) -> Iterator[Tile]:
    yield from _tiles_around(launch, [])
    if (whole := _interleaved_axes(launch)) and len(whole) < len(launch.rows):
        sizes = tuple((each.detail, each.extent) for each in whole)
        for tile in _tiles_around(launch, whole):
            if len(tile.sizes) + len(sizes) > 2:  # the others are offered already
                yield replace(tile, sizes=tile.sizes + sizes)


def _tiles_around(launch: Launch, whole: list[Node]) -> Iterator[Tile]:
    """Tiles along one or two of the rows' axes, other than those that each tile holds `whole`."""
    rows = [each for each in axis_order(launch, True) if each in launch.rows and each not in whole]
    if not rows:
        yield Tile()
        return
    main, longest, accesses = rows[-1], _vector_length(launch), largest_first(launch)
    fastest = (
        min((each for each in access.strides if each not in whole), key=access.strides.__getitem__)
        for access in _large_accesses(launch)
        if main in access.strides
    )
    transposed = [each for each in fastest if each is not main and each in rows][:1]
    # A second axis pays if the main one is short, if windows overlap, or if some loads are the same all along it.
    is_next_useful = main.extent <= _LONGEST_WHOLE_AXIS or longest_row(launch) > 1
    sharing = {each: sum(each not in access.strides and main in access.strides for access in accesses) for each in rows}
    shared = [each for each in sorted(rows, key=sharing.__getitem__)[-2:] if sharing[each]]
    for size in _sizes_along(main, longest):
        yield Tile(((main.detail, size),))
        for second in dict.fromkeys([*transposed, *rows[-2:-1] * is_next_useful, *shared]):
            for depth in _sizes_along(second, longest if second in transposed else 8):
                nears = (1, 2, 4, 8) if second in transposed and size < main.extent else ()
                for near in (*[0] * (depth > 1), *(near for near in nears if near * size < main.extent)):
                    yield Tile(((main.detail, size), (second.detail, depth)), near)


def _with_own_rows(launch: Launch) -> Iterator[Layout]:
    if (length := longest_row(launch)) > LONGEST_OWN_ROW:
        return
    most_points = _MOST_FILTER_POINTS if is_filter(launch) else _MOST_OWN_POINTS
    for tile in _own_tiles(launch):
        points, tiles = tile.points, tiling_of(launch, tile, True).row_tiles
        if points <= _MOST_TILE_POINTS and points * length <= most_points:
            for threads in (threads for threads in (64, 128, 256) if threads < 2 * tiles or threads == 64):
                for batch in (1, 2, 4):
                    if batch == 1 or (batch * points * length <= _MOST_BATCH_POINTS and batch * threads < tiles):
                        yield Layout(tile, 1, threads, batch=batch)


def _shared_tiles(launch: Launch) -> Iterator[Tile]:
    *others, main = axis_order(launch, False)
    longest, accesses = _vector_length(launch), largest_first(launch)
    sizes = _sizes_along(main, longest)
    for size in dict.fromkeys([*sizes[-2:], gcd(main.extent, longest)]):
        yield Tile(((main.detail, size),))
        if others and size == main.extent and 1 < (depth := longest // gcd(size, longest)) <= _MOST_TILE_POINTS // size:
            yield Tile(((main.detail, size), (others[-1].detail, depth)))
    # A store that runs along a row, while the loads run along the columns, or the other way round.
    for access in (each for each in accesses if each.bytes * 4 >= bytes_moved(launch) and main in each.strides):
        if (fastest := min(access.strides, key=access.strides.__getitem__)) is not main:
            for size, depth in product(sizes[-2:], _sizes_along(fastest, longest)[-3:]):
                if size * depth <= _MOST_TILE_POINTS:
                    yield Tile(((main.detail, size), (fastest.detail, depth)))
    for row in (each for each in others if each in launch.rows):  # along which a large tensor stays the same
        if main in accesses[0].strides and any(
            row not in each.strides and each.bytes * 4 >= bytes_moved(launch) for each in accesses
        ):
            yield from (
                Tile(((main.detail, sizes[-1]), (row.detail, depth))) for depth in (2, 4) if depth <= row.extent
            )


def _blocks(launch: Launch, tile: Tile) -> Iterator[tuple[int, int]]:
    """The threads along a row, and the threads across rows."""
    tiling = tiling_of(launch, tile, False)
    length = max(map(tiling.column_tiles, launch.passes))
    # Whole warps that cover a row in a few steps, with few threads to spare.
    snug = [-(-length // (steps * WARP)) * WARP for steps in (1, 2, 4)] if tiling.columns_are_fastest else []
    for along in (along for along in dict.fromkeys([*_POWERS, *snug]) if along < 2 * length or along == 1):
        for across in (across for across in _POWERS if across < 2 * tiling.row_tiles or across * along <= WARP):
            is_all = 2 * along >= length and 2 * across >= tiling.row_tiles
            least = WARP if is_all or across == 1 else 128
            most = max(along, 256) if tiling.columns_are_fastest else 1024
            if least <= along * across <= min(most, 1024):
                yield along, across


def _splits(launch: Launch, plain: Layout, target: Target) -> Iterator[Layout]:
    """A layout, and its forms in which several blocks share a row."""
    yield plain
    whole, cut = Geometry(launch, plain), axis_to_cut(launch)
    steps, is_scan = max(map(whole.steps, launch.passes)), launch.passes[0].is_scan
    points, is_short_of_blocks = steps * plain.tile.points, whole.blocks < 2 * target.cores
    if not is_scan and plain.threads >= 128 and plain.along > 1 and (is_short_of_blocks or points > _MOST_BATCH_POINTS):
        sizes = (size for size in _POWERS[1:] if size <= min(steps, target.max_cluster_blocks))
        yield from (replace(plain, cluster=size) for size in sizes)
    if cut is None or plain.threads not in (256, 512):
        return
    counts = [count for count in _POWERS[1:] if count <= min(steps, cut.extent)]
    filling = [count for count in counts if is_short_of_blocks and count * whole.blocks <= 8 * target.cores][-3:]
    # A row that is read twice, and that not even a cluster can hold, is better cut into parts that a block can hold.
    is_too_long = len(launch.folds) > 1 and points > _MOST_BATCH_POINTS * target.max_cluster_blocks
    held = [count for count in counts if is_too_long and points <= count * _MOST_HELD_POINTS][:2]
    yield from (replace(plain, parts=count) for count in (*filling, *held))


def _with_shared_rows(launch: Launch, target: Target) -> Iterator[Layout]:
    if longest_row(launch) == 1:
        return
    plain = (
        Layout(tile, *block, hold=False)
        for tile in dict.fromkeys(_shared_tiles(launch))
        for block in _blocks(launch, tile)
    )
    for layout in (split for each in plain for split in _splits(launch, each, target)):
        geometry, points = _geometries(launch, layout)[0], layout.tile.points
        steps = max(map(geometry.steps, geometry.launch.passes))
        if steps * points <= _MOST_HELD_POINTS and layout.along > 1:
            yield replace(layout, hold=True)
        if steps * points > _MOST_BATCH_POINTS // 2:
            batches = [n for n in (1, 2, 4, 8, 16) if n == 1 or (n < steps and n * points <= _MOST_BATCH_POINTS)]
            yield from (replace(layout, batch=batch) for batch in batches[-2:] if batch < steps)
