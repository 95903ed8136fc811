"""Gathering a function's stages into as few launches as their rows allow.

A stage joins a launch if it reads that launch's results only for its own row. Results that a later launch needs go to
scratch memory. Until a launch is complete, its rows are one flat axis, and so are its columns.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from tunespace.kit.cuda import Unsupported
from tunespace.kit.run_time_sizes import largest
from tunespace.kit.streaming.algebra import folds, indices
from tunespace.kit.streaming.algebra.nodes import Node, axis, loads_in, variable
from tunespace.kit.streaming.algebra.values import Tensor, cast, rewritten, substituted
from tunespace.kit.streaming.planning.axes import Axes, in_memory_order, next_cut, with_best_axes
from tunespace.kit.streaming.planning.launches import Fold, Launch, Pass, Store
from tunespace.kit.streaming.planning.stages import Stage, flat_position, size_of


@dataclass
class _Group:
    """A launch that may still take further stages."""

    row: Node
    passes: list[Pass] = field(default_factory=list)
    results: dict[Tensor, tuple[Node, Node]] = field(default_factory=dict)
    """For each reduction's tensor: the address that the row has in it, and the variable that holds that element."""
    walk: Node | None = None
    """The place of a row's column in the order in which the first reduction's input lies in memory."""


def gather_launches(stages: Sequence[Stage]) -> list[Launch]:
    groups: list[_Group] = []
    # No stage reads an output, so outputs can come last, when all the rows that they might join are known.
    for stage in sorted(map(_with_cut_axes, _needed(stages)), key=lambda stage: not stage.reduced):
        if not _is_one_to_one(stage.address, (*stage.axes, *stage.reduced * stage.is_scan)):
            raise Unsupported("a block that may write one element several times")
        read = {node.detail for node in loads_in([stage.value])}
        earliest = max((number for number, group in enumerate(groups) if read.intersection(group.results)), default=0)
        if not any(_join(group, stage) for group in groups[earliest:]):
            groups.append(group := _Group(axis("row", size_of(stage.axes))))
            _add(group, stage, _placed(group, stage, in_memory_order(stage.axes, _addresses(stage)), ()))
    loaded = {node.detail for group in groups for each in group.passes for node in loads_in(each.expressions)}
    return [_completed(group, loaded) for group in groups]


def _needed(stages: Sequence[Stage]) -> list[Stage]:
    needed, read = [], set[Tensor]()
    for stage in reversed(stages):
        if not stage.reduced or stage.is_scan or stage.tensor in read:
            needed.append(stage)
            read.update(node.detail for node in loads_in([stage.value]))
    return needed[::-1]


def _with_cut_axes(stage: Stage) -> Stage:
    while (
        cut := next_cut((*stage.axes, *stage.reduced * (not stage.is_scan)), [stage.address, stage.value])
    ) is not None:
        whole, parts, position = cut
        axes, reduced = (
            tuple(new for old in some for new in (parts if old is whole else [old]))
            for some in (stage.axes, stage.reduced)
        )
        address, value = substituted([stage.address, stage.value], {whole: position})
        stage = replace(stage, axes=axes, reduced=reduced, address=indices.recombined(address), value=value)
    return stage


def _is_one_to_one(address: Node, axes: Axes) -> bool:
    terms, reach = indices.terms_of(address)[0], 0
    for atom, factor in sorted(terms.items(), key=lambda term: largest(abs(term[1]))):
        if abs(factor) <= reach:
            return False
        reach += abs(factor) * atom.high
    return set(terms) == set(axes)


def _addresses(stage: Stage) -> list[Node]:
    """The addresses that a stage uses, from the one that covers most points."""
    addresses = [*(node.operands[0] for node in loads_in([stage.value])), stage.address]
    own = {*stage.axes, *stage.reduced}
    return sorted(addresses, key=lambda address: -largest(size_of(list(address.variables & own))))


def _spread(axes: Axes, position: Node) -> dict[Node, Node]:
    return dict(zip(axes, indices.digits(indices.plus(position, 0), [each.extent for each in axes]), strict=True))


def _placed(group: _Group, stage: Stage, rows: Axes, others: Axes) -> dict[Node, Node]:
    """The value of each axis of a stage, if `rows` are the group's rows, and the others are columns."""
    columns = in_memory_order((*others, *stage.reduced), _addresses(stage))
    return _spread(rows, group.row) | _spread(columns, axis(f"column{size_of(columns)}", size_of(columns)))


def _placements(group: _Group, stage: Stage) -> Iterator[dict[Node, Node]]:
    """The likely ways to give each point of a stage its own row and column of a group."""
    addresses = _addresses(stage)
    for node in loads_in([stage.value]):
        if node.detail in group.results:
            rows = tuple(each for each in stage.axes if each in node.operands[0].variables)
            others = tuple(each for each in stage.axes if each not in rows)
            if size_of(rows) == group.row.extent and not (others and stage.reduced):
                for order in (addresses, [node.operands[0]]):
                    yield _placed(group, stage, in_memory_order(rows, order), others)
            return
    if size_of(stage.axes) == group.row.extent:
        yield _placed(group, stage, in_memory_order(stage.axes, addresses), ())
    if group.walk is not None and not stage.reduced and size_of(stage.axes) == size_of(list(group.walk.variables)):
        yield _spread(in_memory_order(stage.axes, addresses), group.walk)


def _join(group: _Group, stage: Stage) -> bool:
    """Add a stage to a group, if it fits there."""
    if stage.is_scan or any(each.is_scan for each in group.passes):
        return False
    for places in _placements(group, stage):
        reads = loads_in(substituted([stage.value], places))
        own = [node for node in reads if node.detail in group.results]
        if any(node.operands[0] is not group.results[node.detail][0] for node in own):
            continue
        columns = {each for place in places.values() for each in place.variables} - {group.row}
        # With one row, a launch has few threads. Work on other columns than its own is better off in another launch.
        has_columns = not columns or any(set(each.columns) == columns for each in group.passes)
        if has_columns or (own and not stage.reduced and largest(size_of(list(columns))) <= _longest(group)):
            _add(group, stage, places)
            return True
    return False


def _longest(group: _Group) -> int:
    return max(largest(size_of(each.columns)) for each in group.passes)


def _add(group: _Group, stage: Stage, places: dict[Node, Node]) -> None:
    def use_result(_: Node, node: Node) -> Node:
        return group.results[node.detail][1] if node.operation == "load" and node.detail in group.results else node

    address, value = rewritten(substituted([stage.address, stage.value], places), use_result)
    address = indices.recombined(address)
    columns = tuple({each for place in places.values() for each in place.variables} - {group.row})
    name = f"total{len(group.results)}"
    if stage.is_scan:
        fold = Fold(name, stage.combine, value, folds.identity(stage.combine, value.dtype))
        group.passes.append(
            Pass(columns, (fold,), (Store(stage.tensor, address, cast(fold.result, stage.tensor.dtype)),))
        )
    elif stage.reduced:
        group.passes.append(Pass(columns, (Fold(name, stage.combine, value),)))
        group.results[stage.tensor] = address, variable(name, value.dtype)
        if group.walk is None:
            walk = flat_position(in_memory_order((*stage.axes, *stage.reduced), _addresses(stage)))
            (group.walk,) = substituted([walk], places)
    else:
        group.passes.append(Pass(columns, stores=(Store(stage.tensor, address, value),)))


def _completed(group: _Group, loaded: set[Tensor]) -> Launch:
    """The launch of a group, in which each piece of work is in the first pass that can do it."""
    kept = [Store(tensor, *place) for tensor, place in group.results.items() if tensor in loaded]
    passes: list[Pass] = []
    for work in [*group.passes, *[Pass((), stores=tuple(kept))] * bool(kept)]:
        needs = work.variables
        ready = max((n + 1 for n, each in enumerate(passes) if needs & {fold.result for fold in each.folds}), default=0)
        if (host := next((n for n in range(ready, len(passes)) if passes[n].columns == work.columns), None)) is None:
            passes.append(work)
        else:
            passes[host] = Pass(work.columns, passes[host].folds + work.folds, passes[host].stores + work.stores)
    return with_best_axes(Launch((group.row,) * (group.row.extent != 1), tuple(passes)))
