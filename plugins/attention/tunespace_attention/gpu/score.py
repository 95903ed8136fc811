"""The change of the scores, rewritten to cost as few instructions for each score as it can.

A thread's keys are `key + step`. `key` is even, and the same for many scores; `step` is known when compiling.
"""

from collections.abc import Callable
from dataclasses import dataclass

from tvm import tirx
from tvm.ir import Expr, TensorLoad, Var

from tunespace.kit import analyzer_over, cuda, ir
from tunespace_attention.expressions import (
    are_equal,
    from_the_leaves,
    from_the_top,
    is_call,
    mentions,
    number,
    offset_of,
    operands,
    with_operands,
    without_scale,
)
from tunespace_attention.problem import Attention

_LARGEST_CAP = 256  # `capping_tanh` is off by up to 2^-22, and the cap multiplies that


@dataclass(frozen=True)
class RowPart:
    """A part of the score that is the same along a row, and is worked out once."""

    name: str
    type: str
    value: str


class ScoreChange:
    """`names` holds the CUDA text of each variable, and gains some. `text_of` translates with those names."""

    def __init__(self, problem: Attention, names: dict[Var, str], text_of: Callable[[Expr], str]) -> None:
        self._problem, self._names, self._text_of = problem, names, text_of
        self._key, self._step = problem.key.var, self._standing_for("step", "int32")
        self._hoisted: list[tuple[Expr, Var]] = []
        self._ramps: list[Expr] = []
        self._moving_parts: list[Var] = []
        self.row_parts: list[RowPart] = []
        self.loads = any(mentions(load, self._key) for load in ir.loads([problem.score]))
        score = from_the_top(problem.score, self._at_step)
        score = from_the_leaves(score, self._with_steps_apart)
        score, offset, self.scale = self._with_offset_apart(score)
        self.offset = "" if offset is None else text_of(from_the_top(offset, self._hoist))
        self.text = text_of(self._with_quick_cap(from_the_top(score, self._hoist), self.scale))

    def _standing_for(self, text: str, dtype: str) -> Var:
        self._names[variable := Var("part", dtype)] = text
        return variable

    def _at_step(self, node: Expr) -> Expr | None:
        """Move from the thread's key to the score's own."""
        if isinstance(node, TensorLoad) and (start := self._start_of_pairs(node)) is not None:
            hoisted = self._text_of(from_the_top(start, self._hoist))
            text = f"from_pairs({self._names[node.source]} + ({hoisted} + key), step)"
            return self._moving(f"{cuda.value_type(ir.dtype_of(node))}({text})", ir.dtype_of(node))
        if isinstance(node, tirx.Cast) and (ir.dtype_of(node.value), ir.dtype_of(node)) == ("int32", "float32"):
            slope = _slope(node.value, self._key)
            return None if not slope else tirx.Add(node, (self._step * slope).astype("float32"))
        if ir.is_branch(node):  # its condition may be all that keeps a load within its tensor
            return ir.substitute([node], {self._key: self._key + self._step})[0]
        return self._key + self._step if node.same_as(self._key) else None

    def _moving(self, text: str, dtype: str) -> Expr:
        self._moving_parts.append(variable := self._standing_for(text, dtype))
        return variable

    def _start_of_pairs(self, load: TensorLoad) -> Expr | None:
        """Where a row starts in a tensor that runs along the keys, if that is an even offset and so is their number."""
        offset = offset_of(load, self._problem.axes)
        if self._problem.key.extent % 2 or _slope(offset, self._key) != 1:
            return None
        start = ir.substitute([offset], {self._key: tirx.const(0, "int32")})[0]
        pattern = analyzer_over(self._problem.axes).modular_set(start)
        return start if pattern.coeff % 2 == 0 and pattern.base % 2 == 0 else None

    def _with_steps_apart(self, node: Expr) -> Expr:
        """Multiply out `factor * (distance + step)`, as ALiBi has it. The first term serves a whole block of keys."""
        if isinstance(node, tirx.Mul) and ir.dtype_of(node) == "float32":
            for factor, total in ((node.a, node.b), (node.b, node.a)):
                is_stepped = isinstance(total, tirx.Add) and set(ir.variables([total.b])) == {self._step}
                if is_stepped and self._is_same_along_row(factor) and self._is_a_distance(total.a):
                    self._ramps.append(tirx.Add(tirx.Mul(factor, total.b), tirx.Mul(factor, total.a)))
                    return self._ramps[-1]
        return node

    def _is_a_distance(self, node: Expr) -> bool:
        is_converted = isinstance(node, tirx.Cast) and ir.dtype_of(node.value) == "int32"
        return is_converted and not mentions(node, self._step, self._problem.product, *self._moving_parts)

    def _with_offset_apart(self, score: Expr) -> tuple[Expr, Expr | None, float]:
        """Read `product * scale + slope * (distance + step)` as a score, an offset that a block shares, and a scale.

        That leaves one multiply-add for each score. Any other score stays whole.
        """
        product, scale = self._problem.product, self._problem.scale
        if not isinstance(score, tirx.Add | tirx.Sub) or self.loads or not isinstance(ramp := score.b, tirx.Add):
            return score, None, scale
        inner, factor = without_scale(score.a)
        if not inner.same_as(product) or not any(are_equal(ramp, each) for each in self._ramps):
            return score, None, scale
        slope = tirx.Mul(ramp.a.a, tirx.const((1 if isinstance(score, tirx.Add) else -1) / factor, "float32"))
        return tirx.Add(product, tirx.Mul(slope, ramp.a.b)), tirx.Mul(slope, ramp.b.b), scale * factor

    def _with_quick_cap(self, node: Expr, factor: float) -> Expr:
        """Use `capping_tanh` wherever nothing but a modest factor lies between a tanh and the softmax."""
        if is_call(node, "tanh") and ir.dtype_of(node) == "float32" and abs(factor) <= _LARGEST_CAP:
            inner, scale = without_scale(node.args[0])
            return self._standing_for(f"capping_tanh({self._text_of(inner)}, {scale!r})", "float32")
        parts = operands(node)
        if isinstance(node, tirx.Mul) and (times := number(node.b)) is not None:
            return tirx.Mul(self._with_quick_cap(node.a, factor * times), node.b)
        if isinstance(node, tirx.Add | tirx.Sub | tirx.Cast | tirx.Select) and ir.is_float(ir.dtype_of(node)):
            return with_operands(node, [self._with_quick_cap(part, factor) for part in parts])
        return node

    def _is_same_along_row(self, node: Expr) -> bool:
        return not mentions(node, self._key, self._step, self._problem.product, *self._moving_parts)

    def _hoist(self, node: Expr, *, is_guarded: bool = False) -> Expr | None:
        if number(node) is not None:
            return node
        if self._is_same_along_row(node) and (isinstance(node, Var) or not is_guarded):
            return self._named(node)
        if ir.is_branch(node):
            sides = [from_the_top(side, lambda part: self._hoist(part, is_guarded=True)) for side in operands(node)]
            return with_operands(node, sides)
        return None

    def _named(self, node: Expr) -> Var:
        for earlier, variable in self._hoisted:
            if are_equal(earlier, node):
                return variable
        name, dtype = f"part{len(self._hoisted)}", ir.dtype_of(node)
        self.row_parts.append(RowPart(name, cuda.value_type(dtype), self._text_of(node)))
        self._hoisted.append((node, variable := self._standing_for(name, dtype)))
        return variable


def _slope(node: Expr, key: Var) -> int | None:
    """How far an integer moves from one key to the next, if that is a constant."""
    if not mentions(node, key) or node.same_as(key):
        return int(node.same_as(key))
    if isinstance(node, tirx.Add | tirx.Sub):
        a, b = _slope(node.a, key), _slope(node.b, key)
        return None if a is None or b is None else a + b if isinstance(node, tirx.Add) else a - b
    if isinstance(node, tirx.Mul) and (factor := ir.constant(node.b)) is not None:
        return None if (inner := _slope(node.a, key)) is None else inner * factor
    return None
