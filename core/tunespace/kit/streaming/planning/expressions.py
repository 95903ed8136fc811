"""TIR's expressions as nodes."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache

from tvm import tirx
from tvm.ir import Call, Expr, TensorLoad, Var

from tunespace.kit import cuda, ir
from tunespace.kit.run_time_sizes import is_at_least, largest, smallest
from tunespace.kit.streaming.algebra import indices
from tunespace.kit.streaming.algebra.nodes import INDEX, Node, constant, make
from tunespace.kit.streaming.algebra.values import cast, guarded, is_narrow_float, negation, select, with_operands

LARGEST_INDEX = 2**30
"""Threads at the end of an axis compute indices beyond it, which must still fit 32 bits."""

_ORDERINGS = {"GE": (1, 0), "GT": (1, -1), "LE": (-1, 0), "LT": (-1, -1)}
"""For `a` compared with `b`: the sign and the offset with which `a - b` is not negative."""


class Reader:
    """Reads the expressions of one block. `element` gives a buffer's value at some coordinates."""

    def __init__(self, variables: Mapping[Var, Node], element: Callable[[Var, Sequence[Node]], Node]) -> None:
        self._element = element
        self._known: dict[Expr, Node] = dict(variables)

    def value(self, expr: Expr) -> Node:
        """The expression in its own type."""
        return cast(self.index(expr), ir.dtype_of(expr))

    def index(self, expr: Expr) -> Node:
        """The expression as an index if it is one, and otherwise in its own type."""
        if expr not in self._known:
            cuda.storage_type(ir.dtype_of(expr))  # refuses vectors and unknown types
            self._known[expr] = self._read(expr)
        return self._known[expr]

    def coordinates(self, buffer: Var, at: Sequence[Expr]) -> list[Node]:
        return [indices.position(self.index(i), size) for i, size in zip(at, ir.shape_of(buffer), strict=True)]

    def _read(self, expr: Expr) -> Node:
        dtype, operation = ir.dtype_of(expr), type(expr).__name__
        may_be_index = dtype in ("int32", "int64")
        if isinstance(expr, tirx.IntImm | tirx.FloatImm):
            is_index = may_be_index and abs(expr.value) <= LARGEST_INDEX
            return indices.number(expr.value) if is_index else constant(expr.value, dtype)
        if isinstance(expr, Var) and (size := ir.constant(expr)) is not None:
            return indices.number(size)
        if isinstance(expr, TensorLoad):
            return self._element(expr.source, self.coordinates(expr.source, expr.indices))
        if isinstance(expr, tirx.Cast):
            inner = self.index(expr.value)
            return inner if inner.dtype == INDEX and may_be_index else cast(inner, dtype)
        if isinstance(expr, tirx.Select):
            return select(*map(self.value, (expr.condition, expr.true_value, expr.false_value)))
        if ir.is_branch(expr):
            condition, chosen, otherwise = map(self.value, expr.args)
            return _choice(condition, guarded(chosen, condition), guarded(otherwise, negation(condition)))
        if isinstance(expr, Call):
            operation, operands = getattr(expr.op, "name", "Call").rpartition(".")[2], list(expr.args)
        else:
            operands = [getattr(expr, field) for field in ("a", "b") if hasattr(expr, field)]
        if not operands or "extern" in operation:
            raise cuda.Unsupported(operation)
        inner_nodes = [self.index(operand) for operand in operands]
        if len(operands) == 2 and all(node.dtype == INDEX for node in inner_nodes):
            result = _on_indices(operation, *inner_nodes)
            if result is not None and max(-smallest(result.low), largest(result.high)) <= LARGEST_INDEX:
                return result
        return _on_values(operation, dtype, [self.value(operand) for operand in operands])


def _choice(condition: Node, chosen: Node, otherwise: Node) -> Node:
    """If both sides do the same to one value each, choose between those values, and do it once."""
    differing = set[tuple[Node, Node]]()

    @cache
    def merged(a: Node, b: Node) -> Node:
        if a is b:
            return a
        kinds = {(x.operation, x.dtype, x.detail, *(operand.dtype for operand in x.operands)) for x in (a, b)}
        if len(kinds) == 1 and a.operation != "load" and all(operand.dtype != INDEX for operand in a.operands):
            return with_operands(a, list(map(merged, a.operands, b.operands)))
        differing.add((a, b))
        return select(condition, a, b)

    shared = merged(chosen, otherwise)
    return shared if len(differing) == 1 else select(condition, chosen, otherwise)


def _on_values(operation: str, dtype: str, operands: list[Node]) -> Node:
    if operation == "And":  # C++ would not evaluate the second if the first fails
        return indices.all_of([operands[0], _after(operands[1], operands[0])])
    if operation == "Or":
        return make("Or", dtype, [operands[0], _after(operands[1], negation(operands[0]))])
    if operation == "Not":
        return negation(*operands)
    if operation == "reinterpret":
        return make(operation, dtype, operands)
    wide = [cast(operand, "float32") if is_narrow_float(operand.dtype) else operand for operand in operands]
    return cast(make(operation, "float32" if is_narrow_float(dtype) else dtype, wide), dtype)


def _after(second: Node, first: Node) -> Node:
    """The second operand of `and` or `or`. A test of bounds may protect its loads."""
    return second if first.load_depth else guarded(second, first)


def _on_indices(operation: str, a: Node, b: Node) -> Node | None:
    fixed = b.low if b.low == b.high else None
    if operation in ("Add", "Sub"):
        return indices.linear([(a, 1), (b, 1 if operation == "Add" else -1)])
    if operation == "Mul" and (fixed is not None or a.low == a.high):
        return indices.linear([(b, a.low) if fixed is None else (a, fixed)])
    if operation in ("FloorDiv", "FloorMod", *("Div", "Mod") * is_at_least(a.low, 0)) and smallest(fixed or 0) > 0:
        return (indices.quotient if operation.endswith("Div") else indices.remainder)(a, b.low)
    if operation in ("Min", "Max"):
        return indices.extreme(operation, a, b)
    if operation in _ORDERINGS:
        sign, offset = _ORDERINGS[operation]
        return indices.nonnegative(indices.linear([(a, sign), (b, -sign)], offset))
    if operation in ("EQ", "NE"):
        is_equal = indices.within(indices.linear([(a, 1), (b, -1)]), 1)
        return is_equal if operation == "EQ" else negation(is_equal)
    return None
