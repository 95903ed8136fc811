"""How a kernel turns codes into weights. Every way gives the very number that the function does.

The quick way works on two 16-bit floats in one register. It starts from a whole number, which is made by putting the
code into the mantissa of a constant, or from a table that a warp holds in its lanes. It goes on only through steps
that the function itself rounds to 16 bits. Any other weight is computed one at a time, in float32.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from tvm import tirx
from tvm.ir import Expr, Var

from tunespace.kit import CodedWeight, ir, ops, span_of

COUNTING_BASES = {"float16": 1024, "bfloat16": 128}
"""For each type, the float whose mantissa counts in steps of one."""

_LARGEST_COUNT = 256  # both 16-bit floats hold every whole number up to here
_LANE_BITS = 4  # of the widest code whose table fits in a warp
_SHORTCUT_BITS = 4
_ARITHMETIC = {tirx.Add: "add", tirx.Sub: "subtract", tirx.Mul: "multiply"}


@dataclass(frozen=True, eq=False)
class Step:
    function: str
    """`add`, `subtract`, `multiply`, or `multiply_add` with two operands."""
    operands: tuple[Var | float, ...]


@dataclass(frozen=True, eq=False)
class Shortcut:
    """A weight `(code - zero) * scale` in bfloat16, in one multiply-add.

    A masked code is a subnormal number that is proportional to it. Since `zero` is 0 or a power of two, its product
    with the scale is exact, so the multiply-add rounds just as the function does. No bfloat16 is large enough to bring
    such a number back to size, so weights come out 2^16 times too small, and the kernel makes up for that in its sums.
    That is exact for scales from 2^-110 to below 2^11, and for 0. A block that has any other scale takes the steps.
    """

    scale: Var
    zero: int


@dataclass(frozen=True, eq=False)
class Decoding:
    terms: Mapping[Var, Expr]
    """What a kernel keeps for each group, in terms of the column and the group."""
    table: Expr | None
    """A function of the code alone, which lane `code` of each warp holds. If it is set, `start` is its value."""
    start: Var
    value: Expr
    """The weight, from `start` and the terms. It is not used if there are `steps`."""
    steps: tuple[Step, ...] | None = None
    """What is done to a pair of values from the table, or else to a pair of `base + (code ^ flip)`."""
    flip: int = 0
    shortcut: Shortcut | None = None

    @property
    def instructions(self) -> float:
        """Roughly how many it takes to decode one weight."""
        fetching = 1 if self.table is None else 2.5
        return fetching + (4 if self.steps is None else len(self.steps) / 2)


def decoding_of(weight: CodedWeight, dtype: str) -> Decoding:
    """`dtype` is the type that the weights are multiplied in."""
    if weight.is_plain:
        return Decoding({}, None, weight.code, weight.value, ())
    if dtype in COUNTING_BASES and 1 << weight.bits <= COUNTING_BASES[dtype] and (counted := _counted(weight, dtype)):
        return counted
    code_only = (node for node in ir.find_all([weight.value], Expr) if _depends_on_code_alone(node, weight.code))
    table = ir.without_widening(next(code_only))
    if weight.bits <= _LANE_BITS and ir.dtype_of(table) in (dtype, "float32"):
        level = Var("level", ir.dtype_of(table))
        value = ir.replace_part(weight.value, table, level)
        if weight.code not in ir.variables([value]):
            path = _path(value, level) if ir.dtype_of(level) == dtype != "float32" else None
            return Decoding(weight.terms, table, level, value, None if path is None else _steps(path, dtype))
    return Decoding(weight.terms, None, weight.code, weight.value)


def _depends_on_code_alone(node: Expr, code: Var) -> bool:
    return ir.is_scalar(node) and set(ir.variables([node])) == {code}


def _path(value: Expr, start: Var) -> list[tuple[Expr, Expr | None]] | None:
    """The operations from `start` to `value`, each with its other operand. None unless they are a single chain."""
    path: list[tuple[Expr, Expr | None]] = []
    while not value.same_as(start):
        if isinstance(value, tirx.Cast):
            path.append((value, None))
            value = value.value
            continue
        if type(value) not in _ARITHMETIC and type(value).__name__ != "BitwiseXor":
            return None
        in_first, in_second = (start in ir.variables([side]) for side in (value.a, value.b))
        if in_second and (in_first or isinstance(value, tirx.Sub)):
            return None
        path.append((value, value.b if in_first else value.a))
        value = value.a if in_first else value.b
    return path[::-1]


def _counted(weight: CodedWeight, dtype: str) -> Decoding | None:
    """The quick decoding of a weight that starts as its code plus whole numbers, such as a zero point."""
    if (path := _path(weight.value, weight.code)) is None:
        return None
    flip, offset, taken = 0, tirx.const(0, "int32"), 0
    for node, other in path:
        if type(node).__name__ == "BitwiseXor":
            if flip or not ir.is_zero(offset) or not 0 < (flip := ir.constant(other) or 0) < 1 << weight.bits:
                return None
        elif other is not None:
            if isinstance(node, tirx.Mul) or (whole := _as_whole_number(other, weight.terms)) is None:
                break
            offset = offset + whole if isinstance(node, tirx.Add) else offset - whole
        low, high = span_of(offset)
        if not _holds(ir.dtype_of(node), low, high + (1 << weight.bits) - 1):
            return None
        taken += 1
    base, steps = COUNTING_BASES[dtype], _steps(path[taken:], dtype)
    if steps is None or not ir.is_float(ir.dtype_of(path[taken - 1][0])):
        return None
    is_one_number = span_of(offset)[0] >= -base  # the type holds the base and the offset together
    numbers = [base - offset] if is_one_number else [tirx.const(base, "int32"), 0 - offset]
    used = {operand for step in steps for operand in step.operands if isinstance(operand, Var)}
    terms, zero = {variable: term for variable, term in weight.terms.items() if variable in used}, Var("zero", dtype)
    if ir.constant(offset) is None:
        terms[zero] = numbers[-1].astype("float32").astype(dtype)
    first = (Step("subtract", (zero if ir.constant(each) is None else float(int(each)),)) for each in numbers)
    shortcut = _shortcut(offset, steps) if dtype == "bfloat16" and weight.bits == _SHORTCUT_BITS else None
    return Decoding(terms, None, weight.code, weight.value, (*first, *steps), flip, shortcut)


def _shortcut(offset: Expr, steps: Sequence[Step]) -> Shortcut | None:
    """`steps` are what is done to the sum of the code and `offset`."""
    if (added := ir.constant(offset)) is None or added > 0 or added.bit_count() > 1:
        return None
    is_scaled = [step.function for step in steps] == ["multiply"]
    return Shortcut(scale, -added) if is_scaled and isinstance(scale := steps[0].operands[0], Var) else None


def _holds(dtype: str, low: int, high: int) -> bool:
    """Whether a type, and also both 16-bit floats, have every whole number of this range."""
    if ir.is_float(dtype):
        return ir.bytes_of(dtype) > 1 and max(-low, high) <= _LARGEST_COUNT
    return dtype != "bool" and np.iinfo(dtype).min <= low and high <= np.iinfo(dtype).max


def _as_whole_number(operand: Expr, terms: Mapping[Var, Expr]) -> Expr | None:
    """An operand as an int32, if it is known to be a small whole number."""
    value = ir.substitute([operand], terms)[0]
    if isinstance(value, tirx.FloatImm):
        is_whole = float(value.value).is_integer() and abs(value.value) <= _LARGEST_COUNT
        return tirx.const(int(value.value), "int32") if is_whole else None
    while isinstance(value, tirx.Cast) and ir.is_float(ir.dtype_of(value)) and ir.bytes_of(ir.dtype_of(value)) > 1:
        value = value.value
    is_small = ir.is_integer(value) and max(map(abs, span_of(value))) <= _LARGEST_COUNT
    return value.astype("int32") if is_small else None


def _steps(path: Sequence[tuple[Expr, Expr | None]], dtype: str) -> tuple[Step, ...] | None:
    """The path as steps in `dtype`, or None if the function keeps more bits than that anywhere."""
    steps: list[Step] = []
    for run in _between_roundings(path, dtype):
        if any(type(node) not in _ARITHMETIC or not ir.is_float(ir.dtype_of(node)) for node, _ in run):
            return None
        names = tuple(_ARITHMETIC[type(node)] for node, _ in run)
        operands = [each for _, other in run if (each := _narrow_operand(other, dtype)) is not None]
        if len(operands) < len(run) or (len(run) > 1 and names != ("multiply", "add")):
            return None
        steps += [Step("_".join(names), tuple(operands))] if run else []
    return tuple(steps)


def _between_roundings(
    path: Sequence[tuple[Expr, Expr | None]], dtype: str
) -> Iterator[list[tuple[Expr, Expr | None]]]:
    """The operations between one value of `dtype` and the next. The path ends in such a value."""
    run = []
    for node, other in path:
        if not isinstance(node, tirx.Cast) or ir.dtype_of(node) not in (dtype, "float32"):
            run.append((node, other))
        if ir.dtype_of(node) == dtype:
            yield run
            run = []


def _narrow_operand(operand: Expr, dtype: str) -> Var | float | None:
    """A term or a number that `dtype` holds exactly."""
    operand = ir.without_widening(operand)
    if isinstance(operand, tirx.FloatImm):
        rounded = float(np.array(operand.value, ops.numpy_dtype(dtype)))
        return rounded if np.isfinite(rounded) and (rounded == operand.value or ir.dtype_of(operand) == dtype) else None
    return operand if isinstance(operand, Var) and ir.dtype_of(operand) == dtype else None
