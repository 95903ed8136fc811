"""Folding the constants of an expression, also where a condition chooses between two of them.

Models write one mask in many ways: `(1 - mask) * lowest`, `tril(ones) == 0`, `where(mask, 0, -inf)`. Folded, each is
a choice by the mask's own condition. TVM's simplifier is of no use here, because it treats floats as real numbers.
"""

import operator
from collections.abc import Callable
from math import isfinite
from typing import Any

import numpy as np
from tvm import tirx
from tvm.ir import Expr

from tunespace.kit import ir, ops
from tunespace_attention.expressions import (
    are_equal,
    from_the_leaves,
    is_call,
    number,
    operands,
    unwidened,
    with_operands,
)

_OPERATIONS: dict[str, Callable[..., Any]] = {"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul}
_OPERATIONS |= {name: getattr(operator, name.lower()) for name in ("EQ", "NE", "LT", "LE", "GT", "GE")}
_OPERATIONS |= {"Cast": lambda x: x, "Not": np.logical_not, "Min": np.fmin, "Max": np.fmax}


def folded(expression: Expr) -> Expr:
    return from_the_leaves(expression, _folded)


def negated(condition: Expr) -> Expr:
    return condition.a if isinstance(condition, tirx.Not) else tirx.Not(condition)


def _folded(node: Expr) -> Expr:
    parts, dtype = operands(node), ir.dtype_of(node)
    if (constant := _evaluated(node)) is not None:
        return constant
    if ir.is_branch(node) and not ir.loads(parts[1:]):  # with nothing to load, both sides can be evaluated
        return _folded(tirx.Select(*parts))
    if isinstance(node, tirx.Select):
        return _folded_choice(node)
    if isinstance(node, tirx.Cast) and ir.dtype_of(node.value) == "bool":
        return tirx.Select(node.value, tirx.const(1, dtype), tirx.const(0, dtype))
    if isinstance(node, tirx.Cast) and ir.dtype_of(narrow := unwidened(node.value)) == dtype:
        return narrow
    if dtype == "bool" and isinstance(node, tirx.BitwiseXor | tirx.And | tirx.Or):
        return _folded_logic(node)
    unknown = [part for part in parts if number(part) is None]
    if len(unknown) == 1 and isinstance(choice := unknown[0], tirx.Select):
        sides = [
            _evaluated(with_operands(node, [side if part is choice else part for part in parts]))
            for side in operands(choice)[1:]
        ]
        if all(side is not None for side in sides):
            return _folded_choice(tirx.Select(choice.condition, *sides))
    return _with_factor_last(node) if dtype == "float32" else node


def _folded_choice(node: tirx.Select) -> Expr:
    condition, yes, no = map(number, operands(node))
    if yes is not None and are_equal(node.true_value, node.false_value):
        return node.true_value
    if condition is not None:
        return node.true_value if condition else node.false_value
    if ir.dtype_of(node) == "bool" and yes is not None and no is not None:
        return node.true_value if yes == no else node.condition if yes else negated(node.condition)
    return node


def _folded_logic(node: Expr) -> Expr:
    for constant, other in ((node.a, node.b), (node.b, node.a)):
        if (value := number(constant)) is not None:
            if isinstance(node, tirx.BitwiseXor):
                return negated(other) if value else other
            return other if bool(value) == isinstance(node, tirx.And) else constant
    return node


def _with_factor_last(node: Expr) -> Expr:
    """Write a product with a constant, or a quotient by one, as `x * constant`. A division costs as much as exp."""
    if isinstance(node, tirx.Mul) and number(node.a) is not None:
        return tirx.Mul(node.b, node.a)
    if isinstance(node, tirx.Div) and (divisor := number(node.b)) and 2.0**-100 < abs(divisor) < 2.0**100:
        return tirx.Mul(node.a, tirx.const(1 / divisor, "float32"))
    return node


def _evaluated(node: Expr) -> Expr | None:
    """The constant that an operation on constants gives, rounded as its type rounds."""
    parts, dtype, kind = operands(node), ir.dtype_of(node), type(node).__name__
    if not parts or any(number(part) is None for part in parts) or {dtype, *map(ir.dtype_of, parts)} - {*ops.DTYPES}:
        return None
    with np.errstate(all="ignore"):
        values = [np.array(number(part)).astype(ops.numpy_dtype(ir.dtype_of(part))) for part in parts]
        if is_call(node, "reinterpret"):
            result: Any = values[0].view(ops.numpy_dtype(dtype))
        elif kind in _OPERATIONS and (ir.is_float(dtype) or isfinite(float(values[0])) or kind != "Cast"):
            result = _OPERATIONS[kind](*values)
        else:
            return None
        result = np.asarray(result).astype(ops.numpy_dtype(dtype))
    return tirx.FloatImm(dtype, float(result)) if ir.is_float(dtype) else tirx.IntImm(dtype, int(result))
