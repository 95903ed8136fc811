"""What a launch in a layout asks of the card: instructions, requests to the caches, and waits."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from math import ceil, gcd, prod

from tunespace.kit import ir
from tunespace.kit.streaming.algebra import indices
from tunespace.kit.streaming.algebra.nodes import INDEX, Node, in_order
from tunespace.kit.streaming.layouts.accesses import VECTOR_BYTES, Access, accesses_of
from tunespace.kit.streaming.layouts.geometry import WARP, Geometry, Tiling
from tunespace.kit.streaming.planning.launches import Launch, Pass
from tunespace.kit.streaming.planning.online import online_pairs
from tunespace.kit.streaming.planning.precision import QUICK

_SECTOR_BYTES, _LINE_BYTES = 32, 128
_SIMPLE = ("Add", "Sub", "Mul", "Min", "Max", "Cast", "Select", "fabs", "max_or_nan", "min_or_nan", "position")
_FREE = ("load", "variable", "constant", "reinterpret")


def _instructions(node: Node) -> float:
    if node.operation in _FREE:
        return 0
    if node.operation in ("sum", "nonnegative", "all"):
        return 0.2  # most are shared by a vector's elements
    is_wide = node.dtype != INDEX and ir.bytes_of(node.dtype) == 8
    is_simple = (
        node.operation in _SIMPLE or node.dtype == "float16" or not (ir.is_float(node.dtype) or node.dtype == INDEX)
    )
    return (1 if is_simple else 4 if node.detail == QUICK or node.dtype == INDEX else 12) * (1 + is_wide)


@lru_cache(maxsize=64)
def _arithmetic(launch: Launch, hold: bool) -> list[Counter[frozenset[Node]]]:
    """For each pass, its instructions by the axes that they depend on."""
    found, held = [], set[Node]()
    for work in launch.passes:
        counts = Counter[frozenset[Node]](
            {frozenset((*launch.rows, *work.columns)): len(work.folds) + len(work.stores)}
        )
        for node in (nodes := in_order(work.expressions, held)):
            axes = (
                each for variable in node.variables for each in ([variable] if variable.dtype == INDEX else launch.rows)
            )
            counts[frozenset(axes)] += _instructions(node)  # type: ignore[assignment]
        held.update(nodes if hold else ())
        found.append(counts)
    return found


def _footprint(steps: Iterable[tuple[float, int]], span: float, unit: int) -> int:
    """The units of memory that a box touches. It has a stride and a count on each side, and `span` bytes at a point."""
    pieces = 1
    for stride, count in sorted(steps):
        if stride <= max(span, unit):
            span += stride * (count - 1)
        else:
            pieces *= count
    return pieces * ceil(span / unit)


@dataclass(frozen=True)
class _Traffic:
    """What one access costs for each tile. The last three are for a whole warp."""

    instructions: float
    elements: float
    lines: float
    sector_bytes: float
    line_bytes: float


@lru_cache(maxsize=4096)
def _traffic(access: Access, tiling: Tiling, sharing: int) -> _Traffic:
    """`sharing` threads of the warp share a row."""
    access = access.unclamped  # most tiles are far from any edge
    size, even, rows = access.tensor.element_bytes, access.even_strides, tiling.launch.rows
    box = {
        each: tiling.sizes[each] if each in rows or not tiling.has_own_rows else each.extent for each in access.strides
    }
    moving = [each for each, count in box.items() if count < each.extent]
    lead = tiling.lead.even_strides if tiling.shift.high and tiling.lead and tiling.main in even else {}
    steps = [
        even[each] * box[each] - lead.get(each, 0) * box[each] * (each is not tiling.main)
        for each in moving
        if each in even
    ]
    uneven = {atom: factor for atom, factor in indices.terms_of(access.address)[0].items() if atom not in even}
    # A quotient of axes that a tile holds whole is a constant at each of its points.
    fixed = [atom for atom in uneven if not atom.load_depth and atom.variables <= box.keys() - moving]
    sides = [(abs(even[each]) * size, count) for each, count in box.items() if each in even]
    sides += [(abs(uneven.pop(atom)) * size, atom.high - atom.low + 1) for atom in fixed]
    width = gcd(VECTOR_BYTES, *(step * size for step in (*steps, *uneven.values())))
    scattered = prod(count for each, count in box.items() if any(each in atom.variables for atom in uneven))
    elements = scattered * min(_footprint(sides, size, size), prod(count for _, count in sides))
    requests = min(elements, scattered * _footprint(sides, size, width))
    extra = 0
    if (
        width < 4
        and not access.is_store
        and (vectors := scattered * _footprint(sides, size, VECTOR_BYTES)) * 6 <= elements
    ):
        requests, extra = 2 * vectors, 20 * vectors  # two aligned vectors, shifted together
    warp, left = [], {True: WARP // sharing, False: sharing}
    columns = [(each, tiling.counts[each], 1) for each in tiling.order if each not in rows and each in box]
    for each, extent, worth in reversed([*tiling.row_digits, *columns]):
        count = min(extent, left[each in rows])
        left[each in rows] = -(-left[each in rows] // count)
        if each in box:
            warp.append((access.strides[each] * size * box[each] * worth, count))
    span = min(VECTOR_BYTES, elements * size / requests)
    whole = [*warp, *((access.strides[each] * size, count) for each, count in box.items())]
    sectors = (
        requests * _footprint(warp, span, _SECTOR_BYTES) if access.is_store else _footprint(whole, size, _SECTOR_BYTES)
    )
    if access.is_store and _footprint(warp, span, _SECTOR_BYTES) == WARP:
        sectors *= 2  # no two threads share a sector, so each is written in pieces
    lines = requests * _footprint(warp, span, _LINE_BYTES)
    line_bytes = _footprint(whole, size, _LINE_BYTES) * _LINE_BYTES
    return _Traffic(2 * requests + extra, elements, lines, sectors * _SECTOR_BYTES, line_bytes)


@dataclass
class Demand:
    """What a launch asks of the card. The first six are for one warp, and the others for one thread."""

    instructions: float = 0
    lines: float = 0
    sector_bytes: float = 0
    line_bytes: float = 0
    stored_sector_bytes: float = 0
    reread_bytes: float = 0
    loads_in_turn: float = 0
    barriers: int = 0
    live_values: float = 0


def demand_of(geometry: Geometry) -> Demand:
    launch, layout, tiling, demand = geometry.launch, geometry.layout, geometry.tiling, Demand()
    seen, held = set[tuple[object, Node]](), 0
    merged = [] if layout.hold else [second for _, second in online_pairs(launch)]
    for work, arithmetic in zip(launch.passes, _arithmetic(launch, layout.hold), strict=True):
        held *= bool(work.columns)
        steps, live, depth = geometry.steps(work), 0.0, 0
        for axes, count in arithmetic.items():
            copies = prod(tiling.sizes[each] for each in axes) * (1 if axes.isdisjoint(work.columns) else steps)
            demand.instructions += count * copies * geometry.repeats
        for access in accesses_of(work):
            is_repeated = (place := (access.tensor, access.address)) in seen
            if is_repeated and (layout.hold or work in merged):
                continue
            seen.add(place)
            traffic = _traffic(access, tiling, geometry.sharing_in_warp)
            is_swept = not layout.has_own_rows and not access.address.variables.isdisjoint(work.columns)
            times = geometry.repeats * (steps if is_swept else 1)
            demand.instructions += times * traffic.instructions
            demand.lines += times * traffic.lines
            demand.sector_bytes += times * traffic.sector_bytes
            demand.line_bytes += times * traffic.line_bytes
            demand.stored_sector_bytes += times * traffic.sector_bytes * access.is_store
            demand.reread_bytes += times * traffic.sector_bytes * is_repeated
            if not access.is_store:
                depth = max(depth, access.address.load_depth + 1)
                live += (
                    traffic.elements
                    * (times if layout.hold else min(times, layout.batch))
                    * access.tensor.element_bytes
                    / 4
                )
        turns = 1 if layout.hold else -(-steps // layout.batch)
        demand.loads_in_turn += (turns + depth - 1) * bool(depth)
        demand.live_values = max(demand.live_values, held + live + geometry.rows_per_thread * len(work.folds))
        if layout.hold and work.columns:  # what a later pass needs is held as one float for each point
            held = max(held, geometry.rows_per_thread * steps * prod(tiling.sizes[each] for each in work.columns))
        _add_exchanges(demand, geometry, work, turns)
    if any(tiling.counts[each] * size > each.extent for each, size in tiling.sizes.items() if each is tiling.main):
        demand.instructions += 3 * prod(tiling.sizes.values()) * geometry.repeats * len(launch.passes)  # for the masks
    return demand


def _add_exchanges(demand: Demand, geometry: Geometry, work: Pass, turns: int) -> None:
    layout, sharing = geometry.layout, geometry.sharing_in_warp
    groups, shuffles = layout.along // sharing, sharing.bit_length() - 1
    if work.is_scan:
        totals = geometry.rows_per_thread * geometry.steps(work)
        demand.instructions += totals * (3 * shuffles + 3 * groups)
        demand.barriers += 2 * turns * (groups > 1)
    else:
        totals = geometry.rows_per_thread * len(work.folds)
        demand.instructions += (
            totals * 2 * (shuffles + (groups > 1) * (shuffles + -(-groups // sharing)) + layout.cluster)
        )
        demand.barriers += len(work.folds) * (groups > 1)
