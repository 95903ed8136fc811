"""PyTorch's symbolic sizes, and its arithmetic on numbers that are not tensors.

A whole number is a Size, a truth is a Size that is 0 or 1, and a float that is not known yet is a float64 value.
"""

import ast
import math
import operator
import re
from collections.abc import Callable, Mapping
from fractions import Fraction
from functools import partial, reduce
from typing import Any

from tunespace.kit import ops
from tunespace.kit.ops import CannotConvert, Size, Value


def _at_least(a: Size, b: Size) -> Size:
    return ops.lesser(ops.greater(a - b + 1, 0), 1)


def _equal(a: Size, b: Size) -> Size:
    return ops.lesser(_at_least(a, b), _at_least(b, a))


_ON_SIZES: dict[str, Callable[..., Size]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "mod", "neg", "pos")},
    "sym_max": ops.greater,
    "sym_min": ops.lesser,
    "max": ops.greater,
    "min": ops.lesser,
    "and_": ops.lesser,
    "or_": ops.greater,
    "sym_not": lambda x: 1 - x,
    "not_": lambda x: 1 - x,
    "eq": _equal,
    "ne": lambda a, b: 1 - _equal(a, b),
    "ge": _at_least,
    "le": lambda a, b: _at_least(b, a),
    "gt": lambda a, b: _at_least(a, b + 1),
    "lt": lambda a, b: _at_least(b, a + 1),
    **dict.fromkeys(("sym_int", "trunc", "floor", "ceil"), lambda size: size),
    "abs": lambda size: ops.greater(size, -size),
    "sym_ite": lambda truth, a, b: truth * a + (1 - truth) * b,
    "sym_sum": sum,
}
_ON_REALS: dict[str, Callable[..., Value]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "neg", "lt", "le", "gt", "ge")},
    "sym_float": lambda x: x,
    "pow": ops.power,
    "eq": ops.equal,
    "ne": lambda a, b: ~ops.equal(a, b),
    **dict.fromkeys(("max", "sym_max"), ops.maximum),
    **dict.fromkeys(("min", "sym_min"), ops.minimum),
    "abs": ops.absolute,
    **dict.fromkeys(("sqrt", "_sym_sqrt"), lambda x: ops.function("sqrt", x)),
}
_ROUNDINGS = {"sym_int": "trunc", "trunc": "trunc", "floor": "floor", "ceil": "ceil", "round": "rint"}
_ASSOCIATIVE = ("add", "mul", "max", "min", "sym_max", "sym_min", "and_", "or_")  # these take any number of operands


def on_numbers(name: str, *operands: Any) -> Any:
    """Apply one of Python's operators, or of PyTorch's `sym_` functions."""
    if name in _ASSOCIATIVE and len(operands) > 2:
        return reduce(partial(on_numbers, name), operands)
    if not any(isinstance(operand, Value | float) for operand in operands):
        if name == "pow" and isinstance(operands[1], int) and operands[1] >= 0:
            return ops.product([operands[0]] * operands[1])
        if name in _ON_SIZES:
            return _ON_SIZES[name](*operands)
    reals = [ops.cast(operand, "float64") for operand in operands]
    if name in _ROUNDINGS:
        return whole_part(reals[0], _ROUNDINGS[name])
    if name not in _ON_REALS:
        raise CannotConvert(f"tunespace has no conversion of {name} on numbers")
    result = _ON_REALS[name](*reals)
    if result.dtype == "bool":
        return whole_part(result, "trunc")
    return known.item() if (known := ops.known(result)) is not None and known.dtype != object else result


def whole_part(real: Value, way: str) -> Size:
    """Round a float to a size. A size that is scaled by a binary fraction stays a formula."""
    parts = [ops.known(operand) for operand in real.inputs]
    if real.op.name in ("multiply", "divide") and way != "rint" and all(part is not None for part in parts):
        size, factor = (part.item() for part in parts)  # type: ignore[union-attr]
        size, factor = (factor, size) if real.op.name == "multiply" and isinstance(size, float) else (size, factor)
        if isinstance(factor, float) and math.isfinite(factor) and factor > 0 and ops.is_at_least(size, 0):
            ratio = Fraction(factor) ** (1 if real.op.name == "multiply" else -1)
            if max(ratio.numerator, ratio.denominator) < 1 << 16:
                return (ops.ceil_div if way == "ceil" else operator.floordiv)(size * ratio.numerator, ratio.denominator)
    return ops.measured(ops.cast(ops.rounded(real, way), "int64"))


_FUNCTIONS = {"Add": "add", "Mul": "mul", "Pow": "pow", "PowByNatural": "pow", "Max": "max", "Min": "min", "Abs": "abs"}
_FUNCTIONS |= {"FloorDiv": "floordiv", "CleanDiv": "floordiv", "Mod": "mod", "PythonMod": "mod", "Identity": "pos"}
_FUNCTIONS |= {"Equality": "eq", "Unequality": "ne", "GreaterThan": "ge", "StrictGreaterThan": "gt", "LessThan": "le"}
_FUNCTIONS |= {"StrictLessThan": "lt", "And": "and_", "Or": "or_", "Not": "not_"}


class Symbols:
    """The size that each of a program's symbols stands for."""

    def __init__(self) -> None:
        self._sizes: dict[Any, Size] = {}

    def declared_shape(self, name: str, example: Any, ranges: Mapping[Any, Any]) -> list[Size]:
        """An input's shape. An extent such as `2 * n` gets a symbol of its own, and `bind` then relates the two."""
        shape: list[Size] = []
        for axis, size in enumerate(example.shape):
            if isinstance(size, int) or size.node.expr.is_number:
                shape.append(int(size))
                continue
            expr, unbounded = size.node.expr, ops.Symbol("")
            low, high = (ranges[expr].lower, ranges[expr].upper) if expr in ranges else (0, unbounded.high)
            # PyTorch says 2 where it means any size, since it never traces with a symbolic 0 or 1.
            bounds = int(low) if low > 2 else 0, int(min(high, unbounded.high))
            shape.append(ops.symbolic(str(expr) if expr.is_Symbol else f"{name}_{axis}", *bounds))
        return shape

    def bind(self, theirs: Any, ours: Size) -> Size:
        """Take note that two sizes are the same, and return the form in which the program goes on to write it."""
        if isinstance(theirs, int):
            return ops.require_equal(theirs, ours, "PyTorch's size and the converted one,")
        expr = theirs.node.expr
        if len(unknown := expr.free_symbols - self._sizes.keys()) == 1:
            (symbol,) = unknown
            offset, slope = expr.subs(symbol, 0), expr.subs(symbol, 1) - expr.subs(symbol, 0)
            if offset.is_Integer and slope.is_Integer and slope > 0 and expr == slope * symbol + offset:
                self._sizes[symbol] = (ours - int(offset)) // int(slope)
        if (size := self.size_of(expr)) is None:
            return ours
        ops.require_equal(size, ours, "PyTorch's size and the converted one,")
        return size

    def size_of(self, expr: Any) -> Size | None:
        """One of PyTorch's formulas as ours, or None if it holds floats or an unknown symbol."""
        if expr.is_Integer or expr in (True, False):
            return int(bool(expr)) if expr.is_Boolean else int(expr)
        if expr.is_Symbol or (name := _FUNCTIONS.get(type(expr).__name__)) is None:
            return self._sizes.get(expr)
        operands = list(map(self.size_of, expr.args))
        if None in operands or (name == "pow" and not (isinstance(operands[1], int) and operands[1] >= 0)):
            return None
        return on_numbers(name, *operands)


_OPERATORS = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.FloorDiv: "floordiv", ast.Mod: "mod", ast.Pow: "pow"}
_OPERATORS |= {ast.Div: "truediv", ast.USub: "neg", ast.Not: "not_", ast.And: "and_", ast.Or: "or_"}  # type: ignore[dict-item]
_OPERATORS |= {ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge"}  # type: ignore[dict-item]


def require_guards(program: Any, inputs: Mapping[str, Any]) -> None:
    """Require what the program assumed of its inputs' sizes when it was traced, such as the side of an `if`."""
    for guard in getattr(program, "_guards_code", ()):
        if not _is_about_strides(tree := ast.parse(guard, mode="eval").body):
            ops.require_at_least(_evaluate(tree, inputs), 1, f"the program was exported for {guard}")


def _is_about_strides(guard: ast.expr) -> bool:
    """Whether a guard is one that PyTorch makes to find a tensor's strides: that some product of sizes is not 1."""
    if not isinstance(guard, ast.Compare) or not isinstance(guard.ops[0], ast.NotEq):
        return False
    left, right = guard.left, guard.comparators[0]
    if isinstance(left, ast.BinOp) and isinstance(left.op, ast.Mod):
        return not isinstance(left.right, ast.Constant)
    if isinstance(right, ast.Constant):
        return right.value in (0, 1)
    return any(isinstance(side, ast.BinOp) and isinstance(side.op, ast.Mult) for side in (left, right))


def _input_at(path: ast.expr, inputs: Mapping[str, Any]) -> Any:
    """The input that a guard calls `L['images'][0]`, say. Its placeholder is `images_0`."""
    first, *rest = re.findall(r"\w+", ast.unparse(path).lower())[1:]
    if first == "flat_args":
        return list(inputs.values())[int(rest[0])]
    for name in ("_".join([first, *rest]), "_".join(rest)):
        if name in inputs:
            return inputs[name]
    raise CannotConvert(f"an assumption about {ast.unparse(path)} cannot be checked", "export it with fixed sizes")


def _evaluate(node: ast.expr, scope: Mapping[str, Any]) -> Any:
    def value(part: ast.expr) -> Any:
        return _evaluate(part, scope)

    match node:
        case ast.Constant():
            return node.value
        case ast.Subscript(value=ast.Call(func=ast.Attribute(attr="size", value=tensor))):
            return _input_at(tensor, scope).shape[value(node.slice)]
        case ast.Subscript():
            return _input_at(node, scope)
        case ast.Call():
            return on_numbers(ast.unparse(node.func).rpartition(".")[2], *map(value, node.args))
        case ast.BinOp():
            return on_numbers(_OPERATORS[type(node.op)], value(node.left), value(node.right))
        case ast.UnaryOp():
            return on_numbers(_OPERATORS[type(node.op)], value(node.operand))  # type: ignore[index]
        case ast.BoolOp():
            return on_numbers(_OPERATORS[type(node.op)], *map(value, node.values))  # type: ignore[index]
        case ast.Compare(ops=[comparison], comparators=[right]):
            return on_numbers(_OPERATORS[type(comparison)], value(node.left), value(right))  # type: ignore[index]
    raise CannotConvert(f"the assumption {ast.unparse(node)} cannot be checked", "export it with fixed sizes")
