"""Take conditions out of loops over vectors, as padding and concatenation have them."""

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import tvm.tirx.script.builder as T
from tvm import tirx
from tvm.ir import Call, Expr, TensorLoad
from tvm_ffi import structural_equal, structural_map

from tunespace.kit import Axis, Linear, RunTimeSize, ir
from tunespace_cpu_tiling.nests.nest import COMPARISONS, ZERO, Nest, new_axis

_MOST_BORDERS = 32
_MOST_BRANCHES = 4  # each may double the code
_OPERATORS = dict(
    zip(COMPARISONS, (operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne), strict=True)
)


@dataclass(frozen=True)
class _Test:
    """`position * factor + offset` compared with zero."""

    compare: Callable[[int, int], bool]
    factor: int
    offset: int

    @staticmethod
    def of(comparison: Expr, axis: Axis) -> "_Test | None":
        form = Linear.of(comparison.a - comparison.b, [axis]) if ir.dtype_of(comparison.a) == "int32" else None
        if form is None or any(isinstance(each, RunTimeSize) for each in (axis.extent, form[axis], form.offset)):
            return None  # a border that moves from call to call is tested in each lane
        return _Test(_OPERATORS[type(comparison)], form[axis], form.offset) if form[axis] else None

    def holds(self, position: int) -> bool:
        return self.compare(position * self.factor + self.offset, 0)

    @property
    def borders(self) -> list[int]:
        """The positions at which the answer differs from that at the position before."""
        root = -self.offset // self.factor
        return [position for position in (root, root + 1) if self.holds(position) != self.holds(position - 1)]


def _branches(value: Expr) -> list[Call]:
    return [call for call in ir.find_all([value], Call) if ir.is_branch(call)]


def _tests(value: Expr, axis: Axis) -> set[_Test]:
    """The comparisons that choose between branches, and depend on `axis` alone."""
    comparisons = ir.find_all([branch.args[0] for branch in _branches(value)], *COMPARISONS)
    tests = {test for comparison in comparisons if (test := _Test.of(comparison, axis))}
    return tests if len(tests) <= _MOST_BORDERS else set()


def borders_of(value: Expr, axis: Axis) -> list[int]:
    """The positions along an axis at which `value` starts to take another branch."""
    return sorted({border for test in _tests(value, axis) for border in test.borders if 0 < border < axis.extent})


def tested_at(value: Expr, axis: Axis, position: Expr | int) -> Expr:
    """`value` with the branches that it takes at one position. It is right wherever no border lies between."""
    tests = _tests(value, axis)

    def moved(comparison: Expr) -> Expr:
        if (test := _Test.of(comparison, axis)) is None or test not in tests:
            return comparison
        if isinstance(position, int):
            return tirx.const(test.holds(position))
        return ir.substitute([comparison], {axis.var: position})[0]

    return _folded(structural_map([value], (COMPARISONS, moved))[0]) if tests else value


def pieces(nest: Nest, axis: Axis) -> Iterator[tuple[Nest, Axis]]:
    """Cut a nest at the borders along an axis. Each piece comes with the shorter axis that takes that one's place."""
    for start, end in pairwise([0, *borders_of(nest.value, axis), axis.extent]):
        shorter = new_axis(end - start)
        piece = replace(nest, value=tested_at(nest.value, axis, start))
        yield piece.with_axis(axis, (shorter,), shorter.var + start), shorter


def in_each_case(value: Expr, axes: Sequence[Axis], write: Callable[[Expr], None], most: int = _MOST_BRANCHES) -> None:
    """In TVM's IR builder: branch on the conditions that do not depend on `axes`, and write each side by itself."""
    varying = {axis.var for axis in axes}
    conditions = (branch.args[0] for branch in _branches(value))
    fixed = [each for each in conditions if not varying & set(ir.variables([each])) and not _may_trap(each)]
    if not fixed or not most:
        write(value)
        return

    def assuming(truth: bool) -> Expr:
        def taken(call: Call) -> Expr:
            is_known = ir.is_branch(call) and structural_equal(call.args[0], fixed[0])
            return call.args[1 if truth else 2] if is_known else call

        return structural_map([value], (Call, taken))[0]

    with T.If(fixed[0]):
        for side, truth in ((T.Then, True), (T.Else, False)):
            with side():
                in_each_case(assuming(truth), axes, write, most - 1)


def with_selects(value: Expr, axis: Axis) -> Expr:
    """Compute both sides of each branch that differs from lane to lane. TVM would give up on vectors.

    The side that is not taken may index past its buffer, so its loads are clamped.
    """

    def clamped(load: TensorLoad) -> Expr:
        return tirx.BufferLoad(load.source, [tirx.max(tirx.min(load.indices[0], load.source.shape[0] - 1), ZERO)])

    def selected(call: Call) -> Expr:
        if not ir.is_branch(call) or axis.var not in ir.variables([call.args[0]]) or _divides_integers(call):
            return call
        return tirx.Select(call.args[0], *structural_map(list(call.args[1:]), (TensorLoad, clamped)))

    return structural_map([value], (Call, selected))[0]


def has_branches(value: Expr) -> bool:
    return bool(_branches(value))


def _may_trap(condition: Expr) -> bool:
    return bool(ir.loads([condition])) or _divides_integers(condition)


def _divides_integers(value: Expr) -> bool:
    divisions = ir.find_all([value], tirx.Div, tirx.Mod, tirx.FloorDiv, tirx.FloorMod)
    return any(not ir.is_float(ir.dtype_of(each)) and (ir.constant(each.b) or 0) <= 0 for each in divisions)


def _folded(value: Expr) -> Expr:
    """Drop what constant conditions rule out. TVM's own simplifier would also rewrite the arithmetic on floats."""

    def logic(node: Expr) -> Expr:
        for known, other in ((node.a, node.b), (node.b, node.a)):
            if (truth := ir.constant(known)) is not None:
                return other if bool(truth) == isinstance(node, tirx.And) else known
        return node

    def negation(node: tirx.Not) -> Expr:
        return node if (truth := ir.constant(node.a)) is None else tirx.const(not truth)

    def branch(call: Call) -> Expr:
        truth = ir.constant(call.args[0]) if ir.is_branch(call) else None
        return call if truth is None else call.args[1 if truth else 2]

    return structural_map([value], [((tirx.And, tirx.Or), logic), (tirx.Not, negation), (Call, branch)])[0]
