"""Walking and rewriting TIR expressions. Nothing here changes the value of an expression."""

from collections.abc import Callable, Sequence

import tvm_ffi
from tvm import tirx
from tvm.ir import Call, Expr, TensorLoad, Var

from tunespace.kit import Axis, analyzer_over, ir, place_values

HALVES = ("float16", "bfloat16")
COMPARISONS = (tirx.EQ, tirx.NE, tirx.LT, tirx.LE, tirx.GT, tirx.GE)

_WHOLE_ARITHMETIC = (tirx.Add, tirx.Sub, tirx.Mul, tirx.FloorDiv, tirx.FloorMod, tirx.Min, tirx.Max)
_NARROWABLE = (*_WHOLE_ARITHMETIC, *COMPARISONS, tirx.Select)
_SCALES = 2.0**-30, 2.0**30  # between these, a scale takes no ordinary score out of the range of float32
_INT32_LIMIT = 2**31 - 1


def operands(node: Expr) -> list[Expr]:
    if isinstance(node, TensorLoad):
        return list(node.indices)
    if isinstance(node, Call):
        return list(node.args)
    if isinstance(node, tirx.Select):
        return [node.condition, node.true_value, node.false_value]
    if isinstance(node, tirx.Cast):
        return [node.value]
    return [getattr(node, name) for name in "ab" if hasattr(node, name)]


def with_operands(node: Expr, new: Sequence[Expr]) -> Expr:
    if all(old.same_as(each) for old, each in zip(operands(node), new, strict=True)):
        return node
    if isinstance(node, TensorLoad):
        return tirx.BufferLoad(node.source, list(new))
    if isinstance(node, Call):
        return Call(node.op, list(new), node.attrs, ret_ty=node.ty)
    return tirx.Cast(ir.dtype_of(node), *new) if isinstance(node, tirx.Cast) else type(node)(*new)


def from_the_top(node: Expr, replace: Callable[[Expr], Expr | None]) -> Expr:
    """Replace the outermost parts for which `replace` has an answer."""
    if (replaced := replace(node)) is not None:
        return replaced
    return with_operands(node, [from_the_top(operand, replace) for operand in operands(node)])


def from_the_leaves(node: Expr, rewrite: Callable[[Expr], Expr]) -> Expr:
    return rewrite(with_operands(node, [from_the_leaves(operand, rewrite) for operand in operands(node)]))


def mentions(node: Expr, *variables: Var) -> bool:
    return not set(variables).isdisjoint(ir.variables([node]))


def are_equal(a: Expr, b: Expr) -> bool:
    return tvm_ffi.structural_equal(a, b)


def is_call(node: Expr, name: str) -> bool:
    return isinstance(node, Call) and getattr(node.op, "name", "").rpartition(".")[2] == name


def is_choice(node: Expr) -> bool:
    """Whether a node has the operands (condition, value if true, value if false)."""
    return isinstance(node, tirx.Select) or ir.is_branch(node)


def number(node: Expr) -> float | None:
    return node.value if isinstance(node, tirx.IntImm | tirx.FloatImm) else None


def without_casts(node: Expr) -> Expr:
    """What lies under the casts from one type of float to another."""
    while isinstance(node, tirx.Cast) and ir.is_float(ir.dtype_of(node)) and ir.is_float(ir.dtype_of(node.value)):
        node = node.value
    return node


def unwidened(node: Expr) -> Expr:
    """What lies under a cast from a 16-bit float to float32, which loses nothing."""
    is_widening = isinstance(node, tirx.Cast) and ir.dtype_of(node) == "float32" and ir.dtype_of(node.value) in HALVES
    return node.value if is_widening else node


def without_scale(node: Expr) -> tuple[Expr, float]:
    """A float32 without its outermost positive, constant factors, and their product."""
    scale = 1.0
    while isinstance(node, tirx.Mul) and _SCALES[0] < scale * (number(node.b) or 0) < _SCALES[1]:
        node, scale = node.a, scale * node.b.value
    return node, scale


def cast(node: Expr, dtype: str) -> Expr:
    """A float in another type of float. The way is through float32, the only cast that the 16-bit types all have."""
    return node if ir.dtype_of(node) == dtype else node.astype("float32").astype(dtype)


def offset_of(load: TensorLoad, axes: Sequence[Axis]) -> Expr:
    """Where an element lies in its compact buffer, as an int32."""
    steps = zip(load.indices, place_values(ir.shape_of(load.source)), strict=True)
    return narrowed(sum((index.astype("int32") * step for index, step in steps), tirx.const(0, "int32")), axes)


def narrowed(root: Expr, axes: Sequence[Axis]) -> Expr:
    """Do arithmetic on positions in 32 bits wherever it fits. Models ask for 64, which are several times slower."""
    analyzer = analyzer_over(axes)

    def in_32_bits(node: Expr) -> Expr | None:
        if ir.dtype_of(node) != "int64":
            return None
        if isinstance(node, tirx.Cast) and ir.dtype_of(node.value) == "int32":
            return node.value
        value = ir.constant(node)
        fits = value is not None and -_INT32_LIMIT <= value <= _INT32_LIMIT
        return ir.expression_of(value or 0) if fits else None

    def narrow(node: Expr) -> Expr:
        parts = operands(node)
        if isinstance(node, tirx.Cast | TensorLoad):
            narrow_parts = [part if (small := in_32_bits(part)) is None else small for part in parts]
            is_idle = isinstance(node, tirx.Cast) and ir.dtype_of(node) == ir.dtype_of(narrow_parts[0])
            return narrow_parts[0] if is_idle else with_operands(node, narrow_parts)
        conditions = parts[:1] if isinstance(node, tirx.Select) else []
        small_parts = [in_32_bits(part) for part in parts[len(conditions) :]]
        if not isinstance(node, _NARROWABLE) or any(part is None for part in small_parts):
            return node
        if isinstance(node, COMPARISONS):
            return type(node)(*small_parts)
        bound = analyzer.const_int_bound(node)
        fits = max(-bound.min_value, bound.max_value) <= _INT32_LIMIT
        return tirx.Cast("int64", type(node)(*conditions, *small_parts)) if fits else node

    return from_the_leaves(root, narrow)
