"""The role of each axis, and where the queries, keys, values and results lie in memory.

The output's axes are split until every address is linear in them. So `head // 4` splits the heads into the set of keys
and the head within its group, and a result of `heads * 64` columns splits into heads and columns.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import gcd

from tvm import tirx
from tvm.ir import Expr, TensorLoad, Var

from tunespace.kit import Axes, Axis, Linear, analyzer_over, ir, largest, place_values
from tunespace_attention.expressions import COMPARISONS, from_the_leaves, mentions, narrowed, offset_of
from tunespace_attention.problem import Tensor
from tunespace_attention.reading.blocks import NOT_IN_PLACE, Blocks, NotAttention
from tunespace_attention.reading.softmax import Softmax

_INDEX_ARITHMETIC = (tirx.FloorDiv, tirx.FloorMod, tirx.Min, tirx.Max)


@dataclass(frozen=True, eq=False)
class Roles:
    """The fields are those of `Attention`."""

    batch: Axes
    heads: Axes
    position: Axis
    key: Axis
    depth: Axis
    column: Axis
    tensors: tuple[Tensor, Tensor, Tensor, Tensor]
    """The queries, the keys, the values and the output."""
    splits: Sequence[tuple[Var, Expr]]

    @property
    def axes(self) -> list[Axis]:
        return [*self.batch, *self.heads, self.position, self.key, self.depth, self.column]

    def in_own_axes(self, expression: Expr) -> Expr:
        """An expression of the output's axes in terms of these, with its indices simplified."""
        return _simplified(_after(self.splits, expression), self.axes)


class _Split(Exception):
    """An address would be linear if the `inner` lowest values of an axis were an axis of their own."""

    def __init__(self, axis: Axis, inner: int) -> None:
        self.axis, self.inner = axis, inner


def find_layouts(blocks: Blocks, found: Softmax) -> Roles:
    output = tirx.BufferLoad(blocks.output, [axis.var for axis in blocks.axes])
    accesses = [*(each for each in found.factors if isinstance(each, TensorLoad)), found.value, output]
    axes, splits = list(blocks.axes), list[tuple[Var, Expr]]()
    while True:
        try:
            *stored, v, out = (_tensor(load, splits, [*axes, found.key, found.depth]) for load in accesses)
            break
        except _Split as split:
            if split.axis not in axes:
                raise NotAttention(
                    f"{NOT_IN_PLACE}: its keys, or the elements of a head, are unevenly spaced"
                ) from None
            name, at = split.axis.var.name, axes.index(split.axis)
            outer = Axis(Var(f"{name}_0", "int32"), split.axis.extent // split.inner)
            axes[at : at + 1] = outer, (inner := Axis(Var(f"{name}_1", "int32"), split.inner))
            splits.append((split.axis.var, outer.var * split.inner + inner.var))
    computed = [_after(splits, each) for each in found.factors if not isinstance(each, TensorLoad)]
    q, k = *(_computed_queries(each, axes, found) for each in computed), *stored
    if q.layout[found.key]:
        q, k = k, q
    if q.layout[found.key] or v.layout[found.depth]:
        raise NotAttention("both factors of its scores move along the keys")
    axes = [axis for axis in axes if axis.extent != 1]
    return _with_roles(axes, found, (q, k, v, out), splits)


def _computed_queries(element: Expr, axes: Sequence[Axis], found: Softmax) -> Tensor:
    value = _simplified(element, [*axes, found.key, found.depth])
    if mentions(value, found.key.var):
        raise NotAttention("it does more to its keys than scale them")
    own = [*(axis for axis in axes if mentions(value, axis.var)), found.depth]
    shape = [axis.extent for axis in own]
    buffer = tirx.decl_buffer(list(map(ir.expression_of, shape)), ir.dtype_of(value), "queries")
    return Tensor(buffer, Linear(dict(zip(own, place_values(shape), strict=True)), 0), value)


def _with_roles(
    axes: list[Axis], found: Softmax, tensors: tuple[Tensor, Tensor, Tensor, Tensor], splits: list[tuple[Var, Expr]]
) -> Roles:
    q, k, v, _ = tensors
    score = _simplified(_after(splits, found.score), [*axes, found.key])
    columns = [axis for axis in axes if not (q.layout[axis] or k.layout[axis] or mentions(score, axis.var))]
    column = min(
        (axis for axis in columns if v.layout[axis]), key=lambda axis: largest(abs(v.layout[axis])), default=_unit()
    )
    batch = tuple(axis for axis in axes if axis is not column and (k.layout[axis] or v.layout[axis]))
    rows = [axis for axis in axes if axis is not column and axis not in batch]
    position = max(rows, key=lambda axis: largest(axis.extent), default=_unit())
    heads = tuple(axis for axis in rows if axis is not position)
    return Roles(batch, heads, position, found.key, found.depth, column, tensors, splits)


def _unit() -> Axis:
    return Axis(Var("unit", "int32"), 1)


def _after(splits: Sequence[tuple[Var, Expr]], expression: Expr) -> Expr:
    for variable, parts in splits:
        expression = ir.substitute([expression], {variable: parts})[0]
    return expression


def _simplified(expression: Expr, axes: Sequence[Axis]) -> Expr:
    """Remove the divisions, clamps and tests of positions that their ranges make idle."""
    analyzer = analyzer_over(axes)

    def simplify(node: Expr) -> Expr:
        if isinstance(node, tirx.Select) and (holds := ir.constant(node.condition)) is not None:
            return node.true_value if holds else node.false_value
        is_candidate = isinstance(node, (*_INDEX_ARITHMETIC, *COMPARISONS))
        if not is_candidate or ir.loads([node]) or not ir.types_in([node]) <= {"int32", "bool"}:
            return node
        simpler = analyzer.simplify(node)
        return node if isinstance(node, COMPARISONS) and ir.constant(simpler) is None else simpler

    return from_the_leaves(narrowed(expression, axes), simplify)


def _tensor(load: TensorLoad, splits: Sequence[tuple[Var, Expr]], axes: Sequence[Axis]) -> Tensor:
    name, indices = load.source.name, [_after(splits, index) for index in load.indices]
    if ir.loads(indices) or set(ir.variables(indices)) - {axis.var for axis in axes}:
        raise NotAttention(f"where it reads {name} depends on data")
    if load.source.strides or ir.constant(load.source.elem_offset) != 0:
        raise NotAttention(f"{name} is not a compact tensor")
    offset = offset_of(tirx.BufferLoad(load.source, indices), axes)
    if (layout := _linear(analyzer_over(axes).simplify(offset), axes)) is None:
        raise NotAttention(f"{NOT_IN_PLACE}: the elements that it reads of {name} are unevenly spaced")
    return Tensor(load.source, layout)


def _linear(node: Expr, axes: Sequence[Axis]) -> Linear | None:
    if (constant := ir.constant(node)) is not None:
        return Linear({}, constant)
    if isinstance(node, Var):
        return Linear({axis: 1 for axis in axes if axis.var.same_as(node) and axis.extent != 1}, 0)
    if not isinstance(node, tirx.Add | tirx.Sub | tirx.Mul | tirx.FloorDiv | tirx.FloorMod):
        return None
    a, b = _linear(node.a, axes), _linear(node.b, axes)
    if a is None or b is None:
        return None
    if isinstance(node, tirx.Add | tirx.Sub):
        return _combined(a, 1, b, 1 if isinstance(node, tirx.Add) else -1)
    if b.factors:
        return _combined(b, a.offset, a, 0) if isinstance(node, tirx.Mul) and not a.factors else None
    if isinstance(node, tirx.Mul):
        return _combined(a, b.offset, b, 0)
    if b.offset <= 0 or (quotient := _quotient(a, b.offset)) is None:
        return None
    return quotient if isinstance(node, tirx.FloorDiv) else _combined(a, 1, quotient, -b.offset)


def _combined(a: Linear, times_a: int, b: Linear, times_b: int) -> Linear:
    factors = {axis: a[axis] * times_a + b[axis] * times_b for axis in {**a.factors, **b.factors}}
    return Linear({axis: factor for axis, factor in factors.items() if factor}, a.offset * times_a + b.offset * times_b)


def _quotient(dividend: Linear, divisor: int) -> Linear | None:
    """The rounded-down quotient. It is linear if the terms that the divisor does not divide never carry into it."""
    rest = Linear({axis: factor for axis, factor in dividend.factors.items() if factor % divisor}, dividend.offset)
    lowest, highest = (bound // divisor for bound in rest.bounds)
    if lowest == highest:
        whole = {axis: factor // divisor for axis, factor in dividend.factors.items() if axis not in rest.factors}
        return Linear(whole, lowest)
    for axis, factor in rest.factors.items():
        inner = divisor // gcd(divisor, factor)
        if inner < axis.extent and axis.extent % inner == 0:
            raise _Split(axis, inner)
    return None
