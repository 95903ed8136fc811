"""What goes into the kernel with a site: the views of its queries, keys and values, and the making of its masks."""

from collections import Counter
from collections.abc import Collection, Hashable, Mapping
from dataclasses import replace

from tunespace.kit import ops
from tunespace.kit.ops import Kind, Value
from tunespace_attention.graph.formulas import formula_for
from tunespace_attention.graph.sites import Site

_VIEWS = ("reshape", "transpose", "broadcast_to", "strided_slice", "copy")
_DEEPEST_MAXIMUM = 20  # steps from the scores to their maximum
_MOST_ROTATED_ROWS = 16  # one tile
_LARGEST_MASK = 96  # operations for one element, counting a shared part each time that it occurs


class Subgraph:
    """Without `in_place`, the queries, keys and values are stored first, each with its heads along its rows.

    The kernel also computes the `rotation`, which `rotation_of` gives.
    """

    def __init__(
        self, site: Site, *, in_place: bool, sees_through_casts: bool, rotation: Collection[Value] = ()
    ) -> None:
        self._rotation = rotation
        self._site, self._in_place, self._sees_through_casts = site, in_place, sees_through_casts
        self._operands: dict[Value, None] = {}
        self._copies: dict[Value, Value] = {}
        self._sizes: dict[Value, int] = {}
        self.result = self._copy(site.end)
        self.operands = list(self._operands)

    def _copy(self, value: Value) -> Value:
        if value not in self._copies:
            self._copies[value] = self._made(value)
        return self._copies[value]

    def _made(self, value: Value) -> Value:
        if value is self._site.scores:
            queries, keys = value.inputs
            queries = self._rotated(queries) if self._rotation else self._tensor(queries)
            keys = self._tensor(keys) if self._in_place else _swapped(self._tensor(ops.swap_axes(keys)))
            return replace(value, inputs=(queries, keys))
        if value is self._site.sums:
            return replace(value, inputs=(self._copy(value.inputs[0]), self._tensor(value.inputs[1])))
        if value.op.name == "subtract" and value in self._site.inside and _is_row_maximum(*value.inputs):
            return replace(value, inputs=(scores := self._copy(value.inputs[0]), _maximum_of_softmax(scores)))
        if ops.is_literal(value):
            return value
        if value.op.name == "constant" and (formula := formula_for(value)) is not None:
            return formula
        if value in self._site.inside or self._size(value) > 0:
            return replace(value, inputs=tuple(map(self._copy, value.inputs)))
        self._operands[value] = None
        return value

    def _rotated(self, queries: Value) -> Value:
        read = (operand for value in self._rotation for operand in value.inputs)
        self._operands |= {each: None for each in read if each not in self._rotation and not ops.is_literal(each)}
        return queries

    def _tensor(self, value: Value) -> Value:
        """Take in the views, scalings and widenings of a query, key or value. The tensor under them is an operand."""
        source = value
        while self._in_place and (under := self._under(source, is_value=value is self._site.sums.inputs[1])):
            source = under
        self._operands[source] = None
        return value

    def _under(self, value: Value, *, is_value: bool) -> Value | None:
        name = value.op.name
        if name in ("multiply", "divide") and not is_value and ops.is_literal(value.inputs[1]):
            return value.inputs[0]
        if name == "cast" and self._sees_through_casts and not is_value and _scales_in_float32(value):
            return value.inputs[0]
        return value.inputs[0] if name in _VIEWS or (_widens(value) and self._sees_through_casts) else None

    def _size(self, value: Value, depth: int = 0) -> int:
        """The operations that a part of a mask or a bias takes inside the kernel, or 0 if it had better be stored."""
        if value not in self._sizes:
            is_taken = depth < _LARGEST_MASK and _is_cheap(value)
            size = 1 + sum(self._size(operand, depth + 1) for operand in value.inputs) if is_taken else 0
            self._sizes[value] = size if size <= _LARGEST_MASK else 0
        return self._sizes[value]


def rotation_of(site: Site, readers: Mapping[Value, int]) -> list[Value]:
    """The steps that make the queries of a decoding step, if they pair up elements as a rotary embedding does.

    Such steps cannot be a product's epilogue, and for so few rows a kernel of their own costs more than they do.
    """
    queries = site.scores.inputs[0]
    if queries.rank < 2 or not isinstance(rows := queries.shape[-2], int) or rows > _MOST_ROTATED_ROWS:
        return []
    steps, own, pending = dict[Value, None](), set[Value](), [queries]
    own_reads = Counter([queries])
    for value in pending:
        is_free = value.op.name in _VIEWS or _widens(value)  # so it does not matter who else reads it
        is_light = value.op.name == "concatenate" or (value.op.kind is Kind.ELEMENTWISE and _is_cheap(value))
        if (is_free or is_light) and value not in own and own_reads[value] >= readers.get(value, 0):
            own.add(value)
            own_reads.update(set(value.inputs))
        elif not is_free or value in steps:
            continue
        if len(steps) == _LARGEST_MASK:
            return []
        steps[value] = None
        pending += value.inputs
    return list(steps) if any(step.op.name == "concatenate" for step in own) else []


def _widens(value: Value) -> bool:
    return value.op.name == "cast" and value.dtype == ops.wide_type(value.inputs[0].dtype)


def _scales_in_float32(rounded: Value) -> bool:
    """Whether a cast ends the three steps in which a 16-bit tensor is scaled: widen, multiply, and round."""
    scaled = rounded.inputs[0]
    is_scaled = scaled.op.name in ("multiply", "divide") and ops.is_literal(scaled.inputs[1])
    return is_scaled and _widens(wide := scaled.inputs[0]) and wide.inputs[0].dtype == rounded.dtype


def _swapped(keys: Value) -> Value:
    """The transpose of `keys`, as a value that reads them. `swap_axes` would undo a transposition that made them."""
    transposed = ops.swap_axes(ops.placeholder("keys", keys.shape, keys.dtype))
    return replace(transposed, inputs=(keys,))


def _is_row_maximum(scores: Value, peak: Value) -> bool:
    """Whether `peak` is the frameworks' maximum along rows, which compares floats as integers in order to keep NaN."""

    def tree(value: Value, depth: int) -> Hashable:
        is_leaf = value is scores or not depth
        return value if is_leaf else ops.signature(value, (tree(operand, depth - 1) for operand in value.inputs))

    scores, peak = (value.inputs[0] if _widens(value) else value for value in (scores, peak))
    if scores.rank < 2 or peak.shape == scores.shape or peak.shape != ops.with_size(scores.shape, scores.rank - 1, 1):
        return False
    maxima = (ops.cast(ops.extremum(x, [x.rank - 1], "max"), peak.dtype) for x in (scores, ops.widened(scores)))
    return tree(peak, _DEEPEST_MAXIMUM) in [tree(maximum, _DEEPEST_MAXIMUM) for maximum in maxima]


def _maximum_of_softmax(scores: Value) -> Value:
    """The plain maximum that a softmax uses. It skips a NaN, which still reaches the row's sum by its exponential."""
    softmax = ops.softmax(scores, axes=(scores.rank - 1,))
    steps = ops.in_order([softmax.op.expand(scores, **softmax.attributes)], {scores}) if softmax.op.expand else []
    return ops.cast(next(step for step in steps if step.op.name == "max"), scores.dtype)


def _is_cheap(value: Value) -> bool:
    if value.op.name == "take":  # a gather is cheap only if it runs along its tensor
        return all(map(_is_a_position, value.inputs[1:]))
    if value.op.kind is Kind.ELEMENTWISE:
        is_simple = value.op.name not in (*ops.FLOAT_FUNCTIONS, "reinterpret") and value.op.expand is None
        return is_simple and not _ends_a_reduction(value)
    if value.op.name == "transpose" and 1 not in value.shape[-2:]:  # a bias is read along the keys
        return value.attributes["order"][-1] == value.rank - 1
    return value.op.kind is Kind.GENERATED or value.op.name in _VIEWS


def _ends_a_reduction(value: Value) -> bool:
    """Whether a value belongs in the kernel of the reduction that it comes from, where it costs nothing."""
    steps = [value]
    for step in steps:
        if step.op.kind is Kind.ELEMENTWISE and len(steps) < _LARGEST_MASK:
            steps += [operand for operand in step.inputs if operand.shape == value.shape and operand not in steps]
    return any(step.op.kind is Kind.REDUCTION for step in steps)


def _is_a_position(value: Value) -> bool:
    if value.op.kind is Kind.GENERATED or value.op.name == "constant":
        return value.op.name != "constant" or ops.is_literal(value) or formula_for(value) is not None
    is_simple = value.op.name in (*_VIEWS, "add", "cast", "where", "less")
    return is_simple and all(map(_is_a_position, value.inputs))
