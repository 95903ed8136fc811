"""The best axes for a launch: cut where its indices divide them, and joined where nothing tells them apart."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import permutations

from tunespace.kit.run_time_sizes import largest
from tunespace.kit.streaming.algebra import indices
from tunespace.kit.streaming.algebra.nodes import INDEX, Node, axis, in_order
from tunespace.kit.streaming.algebra.values import substituted
from tunespace.kit.streaming.planning.launches import Launch

Axes = tuple[Node, ...]


def strides_in(address: Node) -> dict[Node, float]:
    """About how far an address moves with each axis. A table of positions is taken to count up in ones."""
    strides: dict[Node, float] = {}
    for atom, factor in indices.terms_of(indices.unclamped(address))[0].items():
        if atom.operation in ("quotient", "remainder"):
            scale = largest(atom.detail) if atom.operation == "quotient" else 1
            inner = {each: stride / scale for each, stride in strides_in(atom.operands[0]).items()}
        else:
            inner = {each: 1 for each in atom.variables if each.dtype == INDEX}
        for each, stride in inner.items():
            strides[each] = strides.get(each, 0) + largest(abs(factor)) * stride
    return strides


def in_memory_order(axes: Iterable[Node], addresses: Sequence[Node]) -> Axes:
    """Axes from the slowest to the fastest. The first address that has an axis says how fast that is."""
    strides = [strides_in(address) for address in addresses]
    return tuple(sorted(axes, key=lambda each: -next((some[each] for some in strides if each in some), float("inf"))))


def next_cut(axes: Sequence[Node], expressions: Sequence[Node]) -> tuple[Node, Axes, Node] | None:
    """An axis whose cutting saves a division, with its two parts, and its value in terms of them."""
    for node in in_order(expressions):
        if node.operation in ("quotient", "remainder"):
            for atom, factor in indices.terms_of(node.operands[0])[0].items():
                inner, excess = divmod(node.detail, abs(factor))
                if atom in axes and not excess and inner not in (1, atom.extent) and atom.extent % inner == 0:
                    parts = axis(f"{atom.detail}_high", atom.extent // inner), axis(f"{atom.detail}_low", inner)
                    return atom, parts, indices.linear(zip(parts, (inner, 1), strict=True))
    return None


def with_best_axes(launch: Launch) -> Launch:
    is_scan = any(each.is_scan for each in launch.passes)  # its columns keep their order, so they stay one axis
    while (cut := next_cut(launch.rows if is_scan else launch.axes, launch.expressions)) is not None:
        whole, parts, value = cut
        launch = _with_axes(launch, {whole: parts}, {whole: value})
    while (pair := _next_join(launch)) is not None:
        outer, inner = pair
        joined = axis(f"{inner.detail}_joined", outer.extent * inner.extent)
        # Every index has the two only as `outer * inner.extent + inner`, so `inner` can stand for that whole sum.
        launch = _with_axes(launch, {outer: (), inner: (joined,)}, {outer: indices.number(0), inner: joined})
    return _with_plain_names(launch)


def _with_plain_names(launch: Launch) -> Launch:
    """Number the rows and the columns. Knobs name them, so the order is that of the function's own axes."""
    columns = [each for each in launch.axes if each not in launch.rows]
    names = {
        each: axis(f"{kind}_{number}", each.extent)
        for kind, axes in (("row", launch.rows), ("column", columns))
        for number, each in enumerate(axes)
    }
    return _with_axes(launch, {old: (new,) for old, new in names.items()}, names)


def _with_axes(launch: Launch, new_axes: Mapping[Node, Axes], values: Mapping[Node, Node]) -> Launch:
    def renamed(axes: Axes) -> Axes:
        return tuple(new for old in axes for new in new_axes.get(old, (old,)))

    change = partial(substituted, values=values)
    passes = (replace(each.changed(change), columns=renamed(each.columns)) for each in launch.passes)
    return Launch(renamed(launch.rows), tuple(passes))


def _next_join(launch: Launch) -> tuple[Node, Node] | None:
    nodes = in_order(launch.expressions)
    operands = [operand for node in nodes if node.operation != "sum" for operand in node.operands]
    uses = [indices.terms_of(node)[0] for node in {*operands, *launch.expressions} if node.dtype == INDEX]
    for group in (launch.rows, *(each.columns for each in launch.passes)):
        for outer, inner in permutations(group, 2):
            if all(terms.get(outer, 0) == terms.get(inner, 0) * inner.extent for terms in uses):
                return outer, inner
    return None
