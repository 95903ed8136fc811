"""Cutting long rows into parts, for a launch whose rows are too few to fill the card, or too long to hold.

Each part is a row of its own. A *sweep* is a launch that leaves its parts' totals in scratch memory. A later launch
combines those, in a fixed order, so the result is the same in every run. What is stored at every column afterwards is
a plain elementwise launch.
"""

from dataclasses import dataclass, replace
from functools import lru_cache

from tunespace.kit.run_time_sizes import largest
from tunespace.kit.streaming.algebra import folds, indices
from tunespace.kit.streaming.algebra.nodes import Node, axis
from tunespace.kit.streaming.algebra.values import Tensor, apply, cast, load, select, substituted
from tunespace.kit.streaming.planning.axes import with_best_axes
from tunespace.kit.streaming.planning.launches import Fold, Launch, Pass, Store
from tunespace.kit.streaming.planning.online import online_pairs, rescaled, squared_distance, subtracted_in
from tunespace.kit.streaming.planning.stages import flat_position, size_of

_GRAIN = 64  # a part of a contiguous axis starts on a multiple of this, which keeps its vectors aligned


@dataclass(frozen=True)
class Parts:
    sweeps: list[Launch]
    combining: Launch | None = None
    """Stores what belongs to each whole row."""
    elementwise: Launch | None = None


def axis_to_cut(launch: Launch) -> Node | None:
    """The longest of the columns, if all passes have the same ones."""
    columns = {each.columns for each in launch.passes if each.columns}
    return max(columns.pop(), key=lambda each: largest(each.extent)) if len(columns) == 1 else None


@lru_cache(maxsize=256)
def in_parts(launch: Launch, parts: int) -> Parts:
    cutting = _Cutting(launch, parts)
    if launch.passes[0].is_scan:
        return Parts(cutting.scan_sweeps(launch.passes[0]))
    paired = dict(online_pairs(launch, with_variances=True))
    sweeps = [
        cutting.sweep(work, paired.get(work)) for work in launch.passes if work.folds and work not in paired.values()
    ]
    elementwise, results = _elementwise_end(launch)
    own = [store for work in launch.passes if not work.columns for store in work.stores]
    last = Pass((), stores=(*own, *results))
    return Parts(sweeps, Launch(launch.rows, (*cutting.totals_for([last]), last)) if last.stores else None, elementwise)


def _scratch(launch: Launch, fold: Fold, kind: str, axes: tuple[Node, ...]) -> Tensor:
    # No two launches of a function store the same tensor, so its name tells their scratch memory apart.
    return Tensor(f"{launch.stores[0].tensor.name}_{kind}_{fold.name}", fold.term.dtype, (size_of(axes),))


@lru_cache(maxsize=64)
def _elementwise_end(launch: Launch) -> tuple[Launch | None, list[Store]]:
    """The passes that only store as one elementwise launch, and the stores of the results that it reads."""
    passes = [work for work in launch.passes if work.columns and not work.folds]
    if not passes:
        return None, []
    work, address = (
        Pass((), stores=tuple(store for each in passes for store in each.stores)),
        flat_position(launch.rows),
    )
    results = [
        Store(_scratch(launch, fold, "whole", launch.rows), address, fold.result)
        for fold in launch.folds
        if fold.result in work.variables
    ]
    loads = {store.value: load(store.tensor, address) for store in results}
    work = work.changed(lambda nodes: substituted(nodes, loads))
    return with_best_axes(Launch((*launch.rows, *passes[0].columns), (work,))), results


class _Cutting:
    def __init__(self, launch: Launch, parts: int) -> None:
        whole = axis_to_cut(launch)
        assert whole is not None
        length = -(-largest(whole.extent) // parts)
        length = -(-length // _GRAIN) * _GRAIN if length > _GRAIN else length
        self._launch, self._whole = launch, whole
        self._inner = axis(whole.detail, length)  # with the same name, so that a layout's tile applies to it
        self._part, self._other = (
            axis(f"{whole.detail}_{name}", -(-whole.extent // length)) for name in ("part", "other")
        )
        self._rows = (*launch.rows, self._part)
        self._totals: list[list[Fold]] = []
        """The folds over `_other` that combine the parts so far. Each list may use the results of earlier ones."""

    def sweep(self, work: Pass, paired: Pass | None) -> Launch:
        totals = [[Fold(fold.name, fold.combine, self._of_other(fold)) for fold in work.folds]]
        passes = [work]
        if paired is not None:
            local, term = self._within_a_part(work, paired.folds[0])
            passes.append(Pass(work.columns, (local,)))
            totals.append([Fold(local.name, "Add", term)])
        kept = Pass((), stores=tuple(self._keep(fold) for each in passes for fold in each.folds))
        launch = Launch(self._rows, (*self.totals_for([work]), *map(self._on_a_part, passes), kept))
        self._totals += totals
        return launch

    def scan_sweeps(self, work: Pass) -> list[Launch]:
        """A sweep for each part's total, and a scan that starts from the totals of the earlier parts."""
        cut = self._on_a_part(work)
        (scan,), is_earlier = cut.folds, indices.nonnegative(indices.linear([(self._part, 1), (self._other, -1)], -1))
        assert scan.start is not None
        earlier = Fold("earlier", scan.combine, select(is_earlier, self._of_other(scan), scan.start))
        return [
            Launch(self._rows, (Pass(cut.columns, (replace(scan, start=None),)), Pass((), stores=(self._keep(scan),)))),
            Launch(
                self._rows,
                (Pass((self._other,), (earlier,)), replace(cut, folds=(replace(scan, start=earlier.result),))),
            ),
        ]

    def totals_for(self, passes: list[Pass]) -> list[Pass]:
        """The passes that combine the parts of the results that the given ones use."""
        found: list[Pass] = []
        for totals in reversed(self._totals):
            if needed := [fold for fold in totals if any(fold.result in each.variables for each in (*passes, *found))]:
                found.insert(0, Pass((self._other,), tuple(needed)))
        return found

    def _within_a_part(self, work: Pass, total: Fold) -> tuple[Fold, Node]:
        """A sum that subtracts its own part's result of `work`, and what each part then adds to the true sum."""
        (base,) = work.folds
        if base.combine == "Max":
            return total, rescaled(base, total, self._of_other(total), self._of_other(base), base.result)
        own, other = (cast(self._terms_in(work, each), base.term.dtype) for each in (self._part, self._other))
        mean = subtracted_in(total, base.term)
        assert mean is not None
        apart = apply("Mul", other, squared_distance(apply("Div", self._of_other(base), other), mean))
        local = replace(total, term=squared_distance(base.term, apply("Div", base.result, own)))
        return local, apply("Add", self._of_other(total), apart)

    def _terms_in(self, work: Pass, part: Node) -> Node:
        left = indices.linear([(part, -self._inner.extent)], self._whole.extent)
        length = indices.extreme("Min", left, indices.number(self._inner.extent))
        return indices.linear([(length, size_of(work.columns) // self._whole.extent)])

    def _keep(self, fold: Fold) -> Store:
        tensor = _scratch(self._launch, fold, self._whole.detail, self._rows)
        return Store(tensor, flat_position(self._rows), fold.result)

    def _of_other(self, fold: Fold) -> Node:
        return load(self._keep(fold).tensor, flat_position((*self._launch.rows, self._other)))

    def _on_a_part(self, work: Pass) -> Pass:
        position = indices.linear([(self._part, self._inner.extent), (self._inner, 1)])
        is_inside = indices.below(position, self._whole.extent)
        work = work.changed(lambda nodes: substituted(nodes, {self._whole: position}, {self._whole: is_inside}))
        return Pass(
            tuple(self._inner if each is self._whole else each for each in work.columns),
            tuple(
                replace(fold, term=select(is_inside, fold.term, folds.identity(fold.combine, fold.term.dtype)))
                for fold in work.folds
            ),
            tuple(replace(store, guard=indices.all_of([store.guard, is_inside])) for store in work.stores),
        )
