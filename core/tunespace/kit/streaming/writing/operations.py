"""The C++ for one node, given that of its operands. A value has the type in which it is stored."""

import math
from collections.abc import Sequence
from functools import cache

import tvm
from tvm import tirx
from tvm.ir import Call, Var

from tunespace.kit import cuda, ir
from tunespace.kit.streaming.algebra.nodes import INDEX, Node
from tunespace.kit.streaming.planning.precision import QUICK

_OWN_FUNCTIONS = ("max_or_nan", "min_or_nan", "log_add_exp", "__hadd_rn", "__hsub_rn", "__hmul_rn")


def type_name(dtype: str) -> str:
    return "int" if dtype == INDEX else cuda.storage_type(dtype)


def literal(node: Node) -> str:
    if not ir.is_float(node.dtype):
        value = int(node.detail)
        return f"{type_name(node.dtype)}({value if abs(value) < 2**31 else f'{value % 2**64}ull'})"
    number = float(node.detail)
    text = repr(number) if math.isfinite(number) else "NAN" if math.isnan(number) else "-" * (number < 0) + "INFINITY"
    return f"double({text})" if node.dtype == "float64" else f"{type_name(node.dtype)}(float({text}))"


def spelling(node: Node, operands: Sequence[str]) -> str:
    """Raises `cuda.Unsupported` for an operation that CUDA lacks."""
    name = type_name(node.dtype)
    match node.operation:
        case "sum":
            factors, offset = node.detail
            terms = [
                text if factor == 1 else f"{text} * {factor}" for text, factor in zip(operands, factors, strict=True)
            ]
            return " + ".join([*terms, *[str(offset)] * bool(offset or not terms)])
        case "quotient" | "remainder":  # `indices` leaves only dividends that are not negative
            return (
                f"int(unsigned({operands[0]}) {'/' if node.operation == 'quotient' else '%'} unsigned({node.detail}))"
            )
        case "nonnegative":
            return f"{operands[0]} >= 0"
        case "all":
            return " & ".join(operands)
        case "Select":
            return "{} ? {} : {}".format(*operands)
        case "Cast" | "position":
            return f"{'rounded<' + name + '>' if node.dtype in ('float16', 'bfloat16') else name}({operands[0]})"
        case "reinterpret":
            return f"with_bits_of<{name}>({operands[0]})"
    if node.operation in _OWN_FUNCTIONS:
        return f"{node.operation}({', '.join(operands)})"
    dtypes = tuple(each.dtype.replace(INDEX, "int32") for each in (node, *node.operands))
    return _pattern(node.operation, dtypes, node.detail == QUICK).format(*operands)


@cache
def _pattern(operation: str, dtypes: tuple[str, ...], is_quick: bool) -> str:
    """The kit's translation of one operation, with braces for its operands. The first type is the result's."""
    names = {Var("operand", dtype): f"{{{position}}}" for position, dtype in enumerate(dtypes[1:])}
    if operation[0].isupper() and hasattr(tirx, operation):
        example = getattr(tirx, operation)(*names)
    else:
        known = tvm.ir.Op.list_op_names()
        full = next((name for space in ("tirx", "prim") if (name := f"{space}.{operation}") in known), None)
        if full is None:
            raise cuda.Unsupported(operation)
        example = Call(tvm.ir.Op.get(full), list(names), ret_ty=dtypes[0])
    return cuda.expression(example, names, str, stored_as="float16" if is_quick else "float32")
