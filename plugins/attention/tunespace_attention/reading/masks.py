"""Separating the keys that a row cannot see from the rest of its scores, so that a kernel can skip them."""

from dataclasses import dataclass
from functools import reduce
from math import inf

from tvm import tirx
from tvm.ir import Expr, Var

from tunespace.kit import analyzer_over, ir
from tunespace_attention.expressions import COMPARISONS, is_choice, mentions, narrowed, number, operands, with_operands
from tunespace_attention.problem import Mask
from tunespace_attention.reading.constants import folded, negated
from tunespace_attention.reading.layouts import Roles
from tunespace_attention.reading.softmax import FAR_BELOW

_SIGNED = ("int32", "int64")
_OPPOSITES = {
    tirx.LT: tirx.GE,
    tirx.LE: tirx.GT,
    tirx.GT: tirx.LE,
    tirx.GE: tirx.LT,
    tirx.EQ: tirx.NE,
    tirx.NE: tirx.EQ,
}
_FAR = 2**40  # a length from a tensor is held within this, so that no arithmetic on it overflows


def split_mask(score: Expr, product: Var, roles: Roles) -> tuple[Expr, Mask]:
    """The score of the keys that the mask leaves, and the mask."""
    # A very low constant hides a key as well as minus infinity does, but only from a row that has a better one.
    rest, conditions = _unmasked(score, product, roles, FAR_BELOW)
    spans = [_span(condition, roles) for condition in conditions]
    is_by_position = not ir.loads([rest, *conditions]) and all(span.is_exact for span in spans)
    if not (is_by_position and _leaves_a_key(spans, roles)):
        rest, conditions = _unmasked(score, product, roles, -inf)
        spans = [_span(condition, roles) for condition in conditions]
    rows = [axis.var for axis in (*roles.heads, roles.position)]
    others = [condition for condition, span in zip(conditions, spans, strict=True) if not span.is_exact]
    if by_row := [condition for condition in others if mentions(condition, *rows)]:
        rest = tirx.Select(reduce(tirx.And, by_row), rest, tirx.FloatImm(ir.dtype_of(rest), -inf))
    by_key = [condition for condition in others if not mentions(condition, *rows)]
    first = _clamped([bound for span in spans for bound in span.firsts], roles, is_end=False)
    end = _clamped([bound for span in spans for bound in span.ends], roles, is_end=True)
    return rest, Mask(first, end, reduce(tirx.And, by_key) if by_key else None)


def _unmasked(node: Expr, product: Var, roles: Roles, hidden: float) -> tuple[Expr, list[Expr]]:
    """What `node` is wherever some conditions all hold, and those conditions. Elsewhere it is `hidden` or less."""
    parts = operands(node)
    if is_choice(node) and not mentions(parts[0], product):
        for condition, kept, other in (parts, (negated(parts[0]), parts[2], parts[1])):
            if (fill := number(other)) is not None and fill <= hidden:
                if not _stays_within_tensors(kept, roles):  # so the condition has to go on guarding it
                    return tirx.if_then_else(condition, kept, other), _conjuncts(condition)
                rest, conditions = _unmasked(kept, product, roles, hidden)
                return rest, [*_conjuncts(condition), *conditions]
    if isinstance(node, tirx.Add):
        (a, first), (b, second) = (_unmasked(part, product, roles, hidden) for part in parts)
        return (b if number(a) == 0 else a if number(b) == 0 else with_operands(node, [a, b])), first + second
    is_cast = isinstance(node, tirx.Cast) and all(ir.is_float(ir.dtype_of(each)) for each in (node, parts[0]))
    least_factor = 0 if hidden == -inf else 1
    if is_cast or (isinstance(node, tirx.Mul) and least_factor < (number(parts[1]) or 0) < inf):
        rest, conditions = _unmasked(parts[0], product, roles, hidden)
        return folded(with_operands(node, [rest, *parts[1:]])), conditions
    return node, []


def _stays_within_tensors(node: Expr, roles: Roles) -> bool:
    """Whether every load is sure to be of an element that exists, for any row and any key."""
    analyzer = analyzer_over(roles.axes)
    places = [place for load in ir.loads([node]) for place in zip(load.indices, ir.shape_of(load.source), strict=True)]
    tests = (narrowed(tirx.all(index >= 0, index < size), roles.axes) for index, size in places)
    return all(map(analyzer.can_prove, tests))


def _conjuncts(condition: Expr) -> list[Expr]:
    condition = _without_not(condition)
    if isinstance(condition, tirx.And):
        return [*_conjuncts(condition.a), *_conjuncts(condition.b)]
    if isinstance(condition, tirx.LT | tirx.LE) and (inner := _under_absolute(condition.a)) is not None:
        below = tirx.Sub(tirx.const(0, ir.dtype_of(inner)), inner)
        return [type(condition)(side, condition.b) for side in (inner, below)]
    return [condition]


def _without_not(condition: Expr) -> Expr:
    """Move a negation inwards, and turn comparisons of integers to point to the larger side."""
    if isinstance(condition, tirx.Not):
        inner = condition.a
        if isinstance(inner, tirx.Not):
            return _without_not(inner.a)
        if isinstance(inner, tirx.And | tirx.Or):
            return (tirx.Or if isinstance(inner, tirx.And) else tirx.And)(negated(inner.a), negated(inner.b))
        if isinstance(inner, COMPARISONS) and ir.dtype_of(inner.a) in _SIGNED:
            condition = _OPPOSITES[type(inner)](inner.a, inner.b)
    if isinstance(condition, tirx.GT | tirx.GE):
        return (tirx.LT if isinstance(condition, tirx.GT) else tirx.LE)(condition.b, condition.a)
    return condition


def _under_absolute(node: Expr) -> Expr | None:
    """The `x` of an integer `abs(x)`, which TIR writes as a choice between `x` and `0 - x`."""
    if not is_choice(node) or ir.dtype_of(node) not in _SIGNED:
        return None
    condition, yes, no = operands(node)
    if not isinstance(test := _without_not(condition), tirx.LT | tirx.LE) or ir.dtype_of(test.a) != ir.dtype_of(node):
        return None
    analyzer = analyzer_over([])
    return yes if all(ir.is_zero(analyzer.simplify(rest)) for rest in (yes + no, test.b - test.a - yes)) else None


@dataclass(frozen=True)
class _Span:
    """The keys from the greatest of `firsts` up to the least of `ends`, which are int64."""

    firsts: tuple[Expr, ...] = ()
    ends: tuple[Expr, ...] = ()
    is_exact: bool = False
    """Whether a condition holds for all those keys. It never holds for any other."""


def _span(condition: Expr, roles: Roles) -> _Span:
    if not mentions(condition, roles.key.var):
        every, none = (ir.expression_of(count, "int64") for count in (roles.key.extent, 0))
        return _Span(ends=(tirx.Select(condition, every, none),), is_exact=True)
    if len(parts := _conjuncts(condition)) > 1:
        spans = [_span(part, roles) for part in parts]
        firsts, ends = (tuple(x for span in spans for x in getattr(span, side)) for side in ("firsts", "ends"))
        return _Span(firsts, ends, all(span.is_exact for span in spans))
    condition = parts[0]
    if isinstance(condition, tirx.Or):
        return _hull(_span(condition.a, roles), _span(condition.b, roles))
    if not isinstance(condition, tirx.LT | tirx.LE | tirx.EQ) or ir.dtype_of(condition.a) not in _SIGNED:
        return _Span()
    if isinstance(condition, tirx.EQ):
        return _span(tirx.And(tirx.LE(condition.a, condition.b), tirx.LE(condition.b, condition.a)), roles)
    # The condition is `sign * (key // divisor) + rest <= 0`.
    terms = [*_terms(condition.a, 1, roles), *_terms(condition.b, -1, roles)]
    moving = [(sign, term) for sign, term in terms if mentions(term, roles.key.var)]
    if len(moving) != 1 or (divisor := _divisor_of_key(moving[0][1], roles.key.var)) is None:
        return _Span()
    rest = tirx.const(int(isinstance(condition, tirx.LT)), "int64")
    for sign, term in terms:
        if not mentions(term, roles.key.var):
            wide = term.astype("int64")
            if ir.dtype_of(term) == "int64" and ir.constant(term) is None:
                wide = tirx.max(tirx.min(wide, tirx.const(_FAR, "int64")), tirx.const(-_FAR, "int64"))
            rest = rest + wide if sign > 0 else rest - wide
    if moving[0][0] > 0:
        return _Span(ends=((1 - rest) * divisor,), is_exact=True)
    return _Span(firsts=(rest * divisor,), is_exact=True)


def _hull(a: _Span, b: _Span) -> _Span:
    firsts = (tirx.min(reduce(tirx.max, a.firsts), reduce(tirx.max, b.firsts)),) if a.firsts and b.firsts else ()
    ends = (tirx.max(reduce(tirx.min, a.ends), reduce(tirx.min, b.ends)),) if a.ends and b.ends else ()
    share_a_side = not (a.firsts or b.firsts) or not (a.ends or b.ends)
    return _Span(firsts, ends, a.is_exact and b.is_exact and share_a_side)


def _terms(node: Expr, sign: int, roles: Roles) -> list[tuple[int, Expr]]:
    """The terms of a sum, each with its sign. A part that does not move with the key stays whole."""
    if mentions(node, roles.key.var):
        if isinstance(node, tirx.Cast) and (ir.dtype_of(node.value), ir.dtype_of(node)) == _SIGNED:
            return _terms(node.value, sign, roles)
        if isinstance(node, tirx.Add | tirx.Sub):
            return [*_terms(node.a, sign, roles), *_terms(node.b, sign if isinstance(node, tirx.Add) else -sign, roles)]
        if isinstance(node, tirx.Mul) and (factor := ir.constant(node.b)) in (1, -1):
            return _terms(node.a, sign * (factor or 1), roles)
    return [(sign, node)]


def _divisor_of_key(term: Expr, key: Var) -> int | None:
    if isinstance(term, tirx.FloorDiv) and term.a.same_as(key) and 0 < (ir.constant(term.b) or 0) < 2**20:
        return int(term.b)
    return 1 if term.same_as(key) else None


def _leaves_a_key(spans: list[_Span], roles: Roles) -> bool:
    """Whether every row is sure to see some key."""
    firsts = [tirx.const(0, "int64"), *(bound for span in spans for bound in span.firsts)]
    ends = [ir.expression_of(roles.key.extent, "int64"), *(bound for span in spans for bound in span.ends)]
    analyzer = analyzer_over(roles.axes)
    return all(analyzer.can_prove(narrowed(tirx.LT(first, end), roles.axes)) for first in firsts for end in ends)


def _clamped(bounds: list[Expr], roles: Roles, *, is_end: bool) -> Expr:
    none, every = (ir.expression_of(count, "int64") for count in (0, roles.key.extent))
    if is_end:
        return tirx.max(reduce(tirx.min, bounds, every), none).astype("int32")
    return tirx.min(reduce(tirx.max, bounds, none), every).astype("int32")
