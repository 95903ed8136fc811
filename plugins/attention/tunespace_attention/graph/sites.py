"""Places in a graph that may be attention: a product whose left operand comes from another, through a softmax."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace

from tunespace.kit.ops import Graph, Kind, Value

_PRODUCTS = ("matmul", "attention")
_ALONG_ROWS = ("softmax", "max", "sum")
_FARTHEST = 128  # values that are looked at behind the end of a product


@dataclass(frozen=True)
class Site:
    scores: Value
    """The first product."""
    sums: Value
    """The second product."""
    end: Value
    inside: frozenset[Value]
    """Those three, and every value that lies between them."""

    def is_read_elsewhere(self, readers: Mapping[Value, int]) -> bool:
        own = Counter(operand for value in self.inside for operand in set(value.inputs))
        return any(readers.get(value, 0) > own[value] for value in self.inside - {self.end})


def ends_of_products(graph: Graph) -> set[Value]:
    """For each product, the last value of those after it that a kernel can give just by how it stores its rows."""
    values, readers = graph.values(), defaultdict[Value, list[Value | None]](list)
    for value in values:
        for operand in set(value.inputs):
            readers[operand].append(value)
    for root in graph.roots:
        readers[root].append(None)
    ends = set()
    for value in (value for value in values if value.op.name in _PRODUCTS):
        end = value
        while len(readers[value]) == 1 and (reader := readers[value][0]) and _continued(reader) is value:
            value = reader
            end = end if value.op.name == "reshape" else value  # a reshape of a stored value is free
        ends.add(end)
    return ends


def _continued(value: Value) -> Value | None:
    """The operand whose rows `value` only moves, rounds or scales."""
    name = value.op.name
    if name == "transpose":
        return value.inputs[0] if value.attributes["order"][-1] == value.rank - 1 else None
    if name in ("multiply", "divide"):
        rows, factor = value.inputs
        return rows if rows.shape == value.shape and factor.shape[-1:] in ((), (1,)) else None
    return value.inputs[0] if name in ("reshape", "cast", "copy") and value.is_float else None


def site_ending_at(end: Value) -> Site | None:
    end = _with_attention_expanded(end)
    sums = end
    while sums.op.name != "matmul":
        if (before := _continued(sums)) is None:
            return None
        sums = before
    near = _near(end, sums)
    for scores in (value for value in near if value.op.name == "matmul" and value is not sums):
        inside = {scores}
        while more := {value for value in near if value not in inside and inside.intersection(_behind(value, sums))}:
            inside |= more
        has_softmax = any(value.op.name in ("softmax", "exp") for value in inside)
        if has_softmax and sums in inside and scores.count == sums.inputs[0].count:
            return Site(scores, sums, end, frozenset(inside))
    return None


def _with_attention_expanded(value: Value) -> Value:
    """A copy in which the attention that `value` continues is written out. The graph keeps it, if nobody claims it."""
    if value.op.name == "attention" and value.op.expand is not None:
        return replace(value.op.expand(*value.inputs, **value.attributes), origins=value.origins)
    before = _continued(value)
    if before is None or (expanded := _with_attention_expanded(before)) is before:
        return value
    return replace(value, inputs=(expanded, *value.inputs[1:]))


def _near(end: Value, sums: Value) -> list[Value]:
    """The nearest values that `end` comes from, up to and with the products before `sums`."""
    found = [end]
    for value in found:
        if len(found) < _FARTHEST:
            found += [x for x in dict.fromkeys(_behind(value, sums)) if x not in found and x.op.kind is not Kind.STORED]
    return found


def _behind(value: Value, sums: Value) -> tuple[Value, ...]:
    """The operands through which `value` may come from the scores."""
    is_light = value.op.kind in (Kind.ELEMENTWISE, Kind.MOVEMENT) or value.op.name in _ALONG_ROWS
    return value.inputs[:1] if value is sums else value.inputs if is_light else ()
