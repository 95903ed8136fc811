"""Writes the passes of a launch: the sweeps over each row, and how the threads of a row combine their totals."""

from collections.abc import Callable, Sequence
from functools import partial, reduce

from tunespace.kit import ir
from tunespace.kit.run_time_sizes import largest
from tunespace.kit.streaming.algebra import folds, indices
from tunespace.kit.streaming.algebra.nodes import TRUE, Node, axis, loads_in, variable
from tunespace.kit.streaming.algebra.values import apply, select, substituted
from tunespace.kit.streaming.layouts.accesses import VECTOR_BYTES
from tunespace.kit.streaming.layouts.geometry import Geometry
from tunespace.kit.streaming.planning.launches import Fold, Pass, Store
from tunespace.kit.streaming.planning.online import online_pairs, rescaled
from tunespace.kit.streaming.writing.code import Code
from tunespace.kit.streaming.writing.operations import spelling, type_name
from tunespace.kit.streaming.writing.points import Point, Points

Steps = Sequence[Node]
"""The numbers of the steps along a row that a thread takes together."""


def _element(array: str, position: int, dtype: str) -> Node:
    return variable(f"{array}[{position}]", dtype)


class PassWriter:
    def __init__(self, geometry: Geometry) -> None:
        self.code, self.shared_bytes = Code(), 0
        self._geometry, self._layout = geometry, geometry.layout
        self._points = Points(geometry, self.code)
        self._has_met_cluster = False
        totals = geometry.launch.folds
        self._rows = [
            Point(
                row.places | {fold.result: _element(fold.name, n, fold.term.dtype) for fold in totals},
                row.valid,
                row.is_own,
            )
            for n, row in enumerate(self._points.rows)
        ]

    def write(self) -> None:
        launch = self._geometry.launch
        online = {} if self._layout.hold else dict(online_pairs(launch))
        for work in (each for each in launch.passes if each not in online.values()):
            if not work.columns:
                is_first = indices.below(self._points.along, 1)
                self.code.store([store for row in self._rows for store in self._stores(work, row, is_first)])
            elif work.is_scan:
                self._scan(work)
            elif work in online:
                self._peak_and_sum(work, online[work].folds[0])
            else:
                for fold in work.folds:
                    self._declare(fold.name, [folds.identity(fold.combine, fold.term.dtype)] * len(self._rows))
                self._sweep(work, partial(self._fold_and_store, work))
                for fold in work.folds:
                    self._combine_threads(fold)

    def _sweep(self, work: Pass, write: Callable[[Steps], None]) -> None:
        """Write all the steps of a pass. Those at the ends of a row stay out of the loop, with their masks."""
        total, batch = self._geometry.steps(work), self._layout.batch
        if self._layout.hold:
            write([indices.number(step) for step in range(total)])
            return
        fixed = [node for node in loads_in(work.expressions) if node.variables <= set(self._geometry.launch.rows)]
        self.code.load([node for row in self._rows for node in substituted(fixed, row.places, row.valid)])
        whole = self._points.whole_steps(work)
        first = min(total, -(-whole.start // batch) * batch)
        turns = max(0, whole.stop - first) // batch
        if first > batch or total - first - turns * batch > 2 * batch:  # too much to unroll, so all keep their masks
            first, turns = 0, total // batch
        turn = axis(self.code.new_name("turn"), max(turns, 1))
        looped = [indices.linear([(turn, batch)], first + step) for step in range(batch * bool(turns))]
        loop = f'_Pragma("unroll 1") for (int {turn.detail} = 0; {turn.detail} < {turns}; ++{turn.detail})'
        ends = [list(map(indices.number, steps)) for steps in (range(first), range(first + turns * batch, total))]
        for opening, steps in (("", ends[0]), (loop, looped), ("", ends[1])):
            if steps:
                with self.code.scope(opening):
                    write(steps)

    def _points_of(self, row: Point, work: Pass, steps: Steps) -> list[Point]:
        return [point for step in steps for point in self._points.columns(row, work, step)]

    def _stores(self, work: Pass, point: Point, condition: Node = TRUE) -> list[Store]:
        guard, stores = indices.all_of([condition, point.is_own, *point.valid.values()]), []
        for store in work.stores:
            address, value, own = substituted([store.address, store.value, store.guard], point.places, point.valid)
            stores.append(Store(store.tensor, address, value, indices.all_of([guard, own])))
        return stores

    def _term(self, fold: Fold, work: Pass, point: Point) -> Node:
        """A fold's term at a point, or one that changes nothing where the point lies beyond the row."""
        (term,) = substituted([fold.term], point.places, point.valid)
        is_inside = indices.all_of(point.valid[each] for each in work.columns)
        return select(is_inside, term, folds.identity(fold.combine, term.dtype))

    def _declare(self, array: str, values: Sequence[Node]) -> None:
        self.code.line(f"{type_name(values[0].dtype)} {array}[] = {{{', '.join(self.code.values(values))}}};")

    def _update(self, new: dict[Node, Node], stores: Sequence[Store] = ()) -> None:
        """Give some elements of arrays new values, all computed from the old ones, and make some stores."""
        self.code.load([*new.values(), *(store.value for store in stores)])
        texts = self.code.values(list(new.values()))
        self.code.store(stores)
        for element, text in zip(new, texts, strict=True):
            self.code.line(f"{element.detail} = {text};")

    def _fold_and_store(self, work: Pass, steps: Steps) -> None:
        new, stores = {}, []
        for row in self._rows:
            points = self._points_of(row, work, steps)
            stores += [store for point in points for store in self._stores(work, point)]
            for fold in work.folds:
                total, terms = row.places[fold.result], [self._term(fold, work, point) for point in points]
                if self._layout.has_own_rows and (fold.combine, fold.term.operation) == ("Add", "Mul"):
                    terms = [reduce(partial(apply, "Add"), terms)]  # in a chain, each term is one multiply-add
                elif self._layout.has_own_rows and len(work.columns) > 1:
                    # Neighbouring windows then share the totals of the lines of taps that they have in common.
                    width = largest(self._geometry.tiling.columns_of(work)[-1].extent)
                    terms = [folds.combined(fold.combine, terms[tap::width]) for tap in range(width)]
                new[total] = folds.combined(fold.combine, terms if self._layout.hold else [total, *terms])
        self._update(new, stores)

    def _exchange(self, function: str, fold: Fold, totals: int, *arrays: str) -> None:
        dtype, layout = fold.term.dtype, self._layout
        combine = spelling(apply(fold.combine, variable("a", dtype), variable("b", dtype)), "ab")
        name = type_name(dtype)
        team = f"Team<{layout.along}, {layout.across}, {self._geometry.spacing}, {layout.cluster}>"
        shared = f"({name}*)(shared + {self.shared_bytes})"
        self.code.line(
            f"{team}::{function}({', '.join(arrays)}, {shared}, []({name} a, {name} b) {{ return {combine}; }});"
        )
        self.shared_bytes += -(-self._geometry.exchanged(totals) * ir.bytes_of(dtype) // VECTOR_BYTES) * VECTOR_BYTES

    def _combine_threads(self, fold: Fold) -> None:
        if self._layout.cluster > 1 and not self._has_met_cluster:
            self.code.line("await_cluster();  // every block has started, so its shared memory can be written")
            self._has_met_cluster = True
        if self._layout.along * self._layout.cluster > 1:
            self._exchange("fold", fold, len(self._rows), fold.name)

    def _peak_and_sum(self, work: Pass, total: Fold) -> None:
        """Find a maximum and the sum of `exp(term - maximum)` in one sweep."""
        (peak,), dtype = work.folds, total.term.dtype
        own_peaks = f"{peak.name}_own"

        def write(steps: Steps) -> None:
            new, stores = {}, []
            for row in self._rows:
                points, old_peak, old_sum = (
                    self._points_of(row, work, steps),
                    row.places[peak.result],
                    row.places[total.result],
                )
                stores += [store for point in points for store in self._stores(work, point)]
                top = new[old_peak] = folds.combined(
                    "Max", [old_peak, *(self._term(peak, work, each) for each in points)]
                )
                terms = [
                    self._term(total, work, Point(each.places | {peak.result: top}, each.valid)) for each in points
                ]
                new[old_sum] = folds.combined("Add", [rescaled(peak, total, old_sum, old_peak, top), *terms])
            self._update(new, stores)

        for fold in (peak, total):
            self._declare(fold.name, [folds.identity(fold.combine, dtype)] * len(self._rows))
        self._sweep(work, write)
        peaks, sums = ([row.places[fold.result] for row in self._rows] for fold in (peak, total))
        self._declare(own_peaks, peaks)
        self._combine_threads(peak)
        with self.code.scope():
            self._update(
                {
                    sums[n]: rescaled(peak, total, sums[n], _element(own_peaks, n, dtype), peaks[n])
                    for n in range(len(sums))
                }
            )
        self._combine_threads(total)

    def _scan(self, work: Pass) -> None:
        """Each thread scans its tiles, and then the threads of a row scan the tiles' totals."""
        (fold,), dtype = work.folds, work.folds[0].term.dtype
        assert fold.start is not None
        self._declare(fold.name, [substituted([fold.start], row.places, row.valid)[0] for row in self._rows])
        shared_start, shared_ends = self.shared_bytes, []

        def write(steps: Steps) -> None:
            tiles = [self._points.columns(row, work, step) for row in self._rows for step in steps]
            running = [[self._term(fold, work, point) for point in points] for points in tiles]
            for totals in running:
                for n in range(1, len(totals)):
                    totals[n] = apply(fold.combine, totals[n - 1], totals[n])
            self._declare(before := self.code.new_name("before"), [totals[-1] for totals in running])
            self.shared_bytes = shared_start  # a scan ends with a barrier, so the next can use the same memory
            self._exchange("scan", fold, len(tiles), before, fold.name)
            shared_ends.append(self.shared_bytes)
            stores = []
            for n, (points, totals) in enumerate(zip(tiles, running, strict=True)):
                for point, total in zip(points, totals, strict=True):
                    result = {fold.result: apply(fold.combine, _element(before, n, dtype), total)}
                    stores += self._stores(work, Point(point.places | result, point.valid, point.is_own))
            self.code.store(stores)

        self._sweep(work, write)
        self.shared_bytes = max(shared_ends)
