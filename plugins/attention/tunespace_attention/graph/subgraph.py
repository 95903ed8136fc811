"""What goes into the kernel with a site: the views of its queries, keys and values, and the making of its masks."""

from dataclasses import replace

from tunespace.kit import ops
from tunespace.kit.ops import Kind, Value
from tunespace_attention.graph.formulas import formula_for
from tunespace_attention.graph.sites import Site

_VIEWS = ("reshape", "transpose", "broadcast_to", "strided_slice", "copy")
_LARGEST_MASK = 96  # operations for one element, counting a shared part each time that it occurs


class Subgraph:
    """Without `in_place`, the queries, keys and values are stored first, each with its heads along its rows."""

    def __init__(self, site: Site, *, in_place: bool, sees_through_casts: bool) -> None:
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
            queries, keys = self._tensor(value.inputs[0]), value.inputs[1]
            keys = self._tensor(keys) if self._in_place else _swapped(self._tensor(ops.swap_axes(keys)))
            return replace(value, inputs=(queries, keys))
        if value is self._site.sums:
            return replace(value, inputs=(self._copy(value.inputs[0]), self._tensor(value.inputs[1])))
        if ops.is_literal(value):
            return value
        if value.op.name == "constant" and (formula := formula_for(value)) is not None:
            return formula
        if value in self._site.inside or self._size(value) > 0:
            return replace(value, inputs=tuple(map(self._copy, value.inputs)))
        self._operands[value] = None
        return value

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
        is_widening = name == "cast" and value.dtype == ops.wide_type(value.inputs[0].dtype)
        return value.inputs[0] if name in _VIEWS or (is_widening and self._sees_through_casts) else None

    def _size(self, value: Value, depth: int = 0) -> int:
        """The operations that a part of a mask or a bias takes inside the kernel, or 0 if it had better be stored."""
        if value not in self._sizes:
            is_taken = depth < _LARGEST_MASK and _is_cheap(value)
            size = 1 + sum(self._size(operand, depth + 1) for operand in value.inputs) if is_taken else 0
            self._sizes[value] = size if size <= _LARGEST_MASK else 0
        return self._sizes[value]


def _swapped(keys: Value) -> Value:
    """The transpose of `keys`, as a value that reads them. `swap_axes` would undo a transposition that made them."""
    transposed = ops.swap_axes(ops.placeholder("keys", keys.shape, keys.dtype))
    return replace(transposed, inputs=(keys,))


def _is_cheap(value: Value) -> bool:
    if value.op.name == "take":  # a gather is cheap only if it runs along its tensor
        return all(map(_is_a_position, value.inputs[1:]))
    if value.op.kind is Kind.ELEMENTWISE:
        is_costly = value.op.name in ops.FLOAT_FUNCTIONS or value.op.expand is not None
        return not is_costly
    return value.op.kind is Kind.GENERATED or value.op.name in _VIEWS


def _is_a_position(value: Value) -> bool:
    if value.op.kind is Kind.GENERATED or value.op.name == "constant":
        return value.op.name != "constant" or ops.is_literal(value) or formula_for(value) is not None
    is_simple = value.op.name in (*_VIEWS, "add", "cast", "where", "less")
    return is_simple and all(map(_is_a_position, value.inputs))
