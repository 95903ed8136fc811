"""Finding the two products of a function, and the softmax between them."""

from dataclasses import dataclass
from math import inf

from tvm import tirx
from tvm.ir import Expr, TensorLoad, Var

from tunespace.kit import Axis, ir
from tunespace_attention.expressions import (
    HALVES,
    are_equal,
    cast,
    from_the_top,
    is_call,
    is_choice,
    mentions,
    number,
    operands,
    unwidened,
    without_casts,
)
from tunespace_attention.reading.blocks import Blocks, NotAttention
from tunespace_attention.reading.constants import folded

FAR_BELOW = -60000.0
"""A constant this low stands for minus infinity. The lowest float16 is one."""


@dataclass(frozen=True, eq=False)
class Softmax:
    """The parts of attention, in terms of the output's axes. The fields are those of `Attention`."""

    key: Axis
    depth: Axis
    factors: tuple[Expr, Expr]
    """The query and the key, in either order. At least one is an element of a parameter."""
    value: TensorLoad
    product: Var
    score: Expr
    average: Var
    total: Var
    result: Expr
    rounds_weights: bool


def find_softmax(blocks: Blocks) -> Softmax:
    result = folded(blocks.result())
    sums = [load for load in blocks.reduced_loads(result) if _is_sum(blocks, load)]
    if not sums:
        raise NotAttention("its result does not come from a sum")
    key = Axis(Var("key", "int32"), blocks.reduction(sums[0]).extent)
    terms = [(load, _factors(blocks, blocks.term(load, key))) for load in sums]
    weighted = [(load, factors) for load, factors in terms if factors is not None]
    if len(weighted) != 1 or blocks.reduction(weighted[0][0]).extent != key.extent:
        raise NotAttention("its result does not come from one product of weights with a tensor of values")
    weighted_sum, (weight, value) = weighted[0]
    rows = _Rows(blocks, key, weight, result)
    scores = _only(blocks.reduced_loads(rows.score), "its scores do not come from one product")
    if not _is_sum(blocks, scores):
        raise NotAttention("its scores do not come from a sum")
    depth, product = Axis(Var("depth", "int32"), blocks.reduction(scores).extent), Var("product", "float32")
    factors, scale = _query_and_key(blocks, blocks.term(scores, depth))
    score = _replaced(rows.score, scores, product if scale == 1 else tirx.Mul(product, tirx.const(scale, "float32")))
    result = rows.finished(result, weighted_sum)
    if blocks.reduced_loads(result):
        raise NotAttention("its result uses the sums of the softmax for more than to normalise the weights")
    is_rounded = ir.dtype_of(unwidened(weight)) in HALVES
    return Softmax(key, depth, factors, value, product, score, rows.average, rows.total, result, is_rounded)


class _Rows:
    """The softmax of each row: what it is of, and what becomes of its weights."""

    def __init__(self, blocks: Blocks, key: Axis, weight: Expr, result: Expr) -> None:
        self._key, self._weight = key, folded(weight)
        self.average, self.total = Var("average", "float32"), Var("total", "float32")
        sums = [load for part in (self._weight, result) for load in blocks.reduced_loads(part) if _is_sum(blocks, load)]
        exponentials = [(load, without_casts(folded(blocks.term(load, key)))) for load in sums]
        exponentials = [(load, term) for load, term in exponentials if is_call(term, "exp")]
        if not exponentials or blocks.reduction(exponentials[0][0]).extent != key.extent:
            raise NotAttention("it has no sum of exponentials along the keys")
        self._sum, self._exp = exponentials[0]
        self.score, peak = _difference(without_casts(self._exp.args[0]))
        reduction = blocks.reduction(peak) if any(peak.same_as(x) for x in blocks.reduced_loads(peak)) else None
        if (
            reduction is None
            or (reduction.operation, reduction.extent) != (tirx.Max, key.extent)
            or mentions(peak, key.var)
            or mentions(self._sum, key.var)
            or not are_equal(unwidened(folded(blocks.term(peak, key))), unwidened(self.score))
        ):
            raise NotAttention("its exponentials are not of the scores less their maximum along the keys")
        if (start := number(folded(reduction.start))) is None or not start <= FAR_BELOW:
            raise NotAttention("its maximum does not start from the lowest number")
        self._can_sum_to_zero = start != -inf  # from there, a row without keys has NaN for every exponential

    def finished(self, result: Expr, weighted_sum: TensorLoad) -> Expr:
        """The result in terms of `average` and `total`. It may divide by the sum before the product, or after it."""
        if not are_equal(without_casts(self._weight), self._exp):
            return _replaced(result, weighted_sum, self._carried_over(self._weight, self.average))
        return from_the_top(result, lambda node: self._quotient(node, weighted_sum, self.average))

    def _carried_over(self, weight: Expr, average: Expr) -> Expr:
        """Do to the average of the values what the function does to each of the row's weights."""
        weight = without_casts(weight)
        if (quotient := self._quotient(weight, self._exp, average)) is not None:
            return cast(quotient, "float32")
        if isinstance(weight, tirx.Mul):
            for inner, factor in ((weight.a, weight.b), (weight.b, weight.a)):
                if not mentions(factor, self._key.var) and not self._is_of_softmax(factor):
                    return tirx.Mul(self._carried_over(inner, average), cast(factor, "float32"))
        if is_choice(weight):
            condition, *sides = operands(weight)
            if is_call(condition, "isnan"):  # one weight of a row is NaN only if all are, as the total over itself is
                inner = self._carried_over(condition.args[0], tirx.Div(self.total, self.total))
                condition = tirx.isnan(inner)
            if not mentions(condition, self._key.var) and not self._is_of_softmax(condition):
                zero = tirx.const(0, "float32")
                sides = [zero if number(side) == 0 else self._carried_over(side, average) for side in sides]
                return tirx.Select(condition, *sides)
        raise NotAttention("its weights are changed after the softmax, and not by the same factor along a row")

    def _is_of_softmax(self, node: Expr) -> bool:
        return any(load.source.same_as(self._sum.source) for load in ir.loads([node]))

    def _quotient(self, node: Expr, dividend: Expr, average: Expr) -> Expr | None:
        """If `node` is `dividend` over the sum of the exponentials, the expression of `average` that it stands for."""
        pairs = [(node.a, node.b)] if isinstance(node, tirx.Div) else []
        if isinstance(node, tirx.Mul):
            sides = ((node.a, without_casts(node.b)), (node.b, without_casts(node.a)))
            pairs = [(a, b.b) for a, b in sides if isinstance(b, tirx.Div) and number(b.a) == 1]
        for above, below in ((without_casts(a), without_casts(b)) for a, b in pairs):
            if not are_equal(above, dividend):
                continue
            if are_equal(below, self._sum) or (self._is_guarded_sum(below) and not self._can_sum_to_zero):
                return cast(average, ir.dtype_of(node))
            if self._is_guarded_sum(below):
                zero = tirx.const(0, "float32")
                return cast(tirx.Select(tirx.EQ(self.total, zero), zero, average), ir.dtype_of(node))
        return None

    def _is_guarded_sum(self, node: Expr) -> bool:
        """Whether `node` is the sum of the exponentials, with some other number in place of 0."""
        if not is_choice(node) or not isinstance(test := operands(node)[0], tirx.EQ):
            return False
        _, instead, otherwise = operands(node)
        is_sum = all(are_equal(without_casts(part), self._sum) for part in (test.a, otherwise))
        return is_sum and number(test.b) == 0 and 0 < (number(instead) or 0) < inf


def _is_sum(blocks: Blocks, load: TensorLoad) -> bool:
    reduction = blocks.reduction(load)
    return reduction.operation is tirx.Add and number(folded(reduction.start)) == 0


def _only(loads: list[TensorLoad], complaint: str) -> TensorLoad:
    if len(loads) != 1:
        raise NotAttention(complaint)
    return loads[0]


def _replaced(root: Expr, load: TensorLoad, value: Expr) -> Expr:
    return from_the_top(root, lambda node: cast(value, ir.dtype_of(load)) if are_equal(node, load) else None)


def _difference(node: Expr) -> tuple[Expr, Expr]:
    """Read `a - b`, which may be written `a + b * -1`. The casts of `b` are left out."""
    if isinstance(node, tirx.Sub):
        return node.a, without_casts(node.b)
    if isinstance(node, tirx.Add) and isinstance(node.b, tirx.Mul) and number(node.b.b) == -1:
        return node.a, without_casts(node.b.a)
    raise NotAttention("its softmax does not subtract the maximum, so it overflows where a kernel would not")


def _factors(blocks: Blocks, term: Expr) -> tuple[Expr, TensorLoad] | None:
    """Read a term as a weight times an element of a parameter."""
    if isinstance(term := without_casts(term), tirx.Mul):
        for weight, value in ((term.a, unwidened(term.b)), (term.b, unwidened(term.a))):
            if isinstance(value, TensorLoad) and not blocks.reduced_loads(value) and blocks.reduced_loads(weight):
                return weight, value
    return None


def _query_and_key(blocks: Blocks, term: Expr) -> tuple[tuple[Expr, Expr], float]:
    """Read a term as a product of two elements, and of constants, which are multiplied together.

    One element may be computed from parameters, if it is rounded to 16 bits.
    """
    elements, scale, pending = [], 1.0, [folded(term)]
    while pending:
        element = unwidened(node := pending.pop())
        if (factor := number(node)) is not None:
            scale *= factor
        elif isinstance(product := without_casts(node), tirx.Mul):
            pending += [product.b, product.a]
        elif (isinstance(element, TensorLoad) or ir.dtype_of(element) in HALVES) and not blocks.reduced_loads(element):
            elements.append(element)
        else:
            raise NotAttention("it does more to its queries or keys than scale them")
    if len(elements) != 2 or not any(isinstance(each, TensorLoad) for each in elements) or not 0 < abs(scale) < inf:
        raise NotAttention("its scores are not a product of two tensors")
    return (elements[0], elements[1]), scale
