"""Take a weight's expression apart: into its code, the terms that a group shares, and the arithmetic on them.

No layout is known by name. The code is the narrowest integer through which the element depends on its place in its
group, however shifts, masks and choices have fetched it.
"""

from collections.abc import Sequence
from functools import reduce
from math import gcd, prod

import tvm_ffi
from tvm import tirx
from tvm.ir import Call, Expr, TensorLoad, Var
from tvm_ffi import structural_equal

from tunespace.api import Declined, Preparation
from tunespace.kit import ir
from tunespace.kit.axes import Axis, analyzer_over, with_simple_divisions
from tunespace.kit.bit_fields import bit_field, span_of
from tunespace.kit.constants import is_constant
from tunespace.kit.quantized import WORD_BITS, CodedWeight, packed_codes

NOT_CODED = Declined("neither operand is decoded from codes of 4 or 8 bits")

_SMALLEST_GROUP = 16  # a load that changes more often than this along the depth fetches codes


def read_weight(
    func: tirx.PrimFunc, element: Expr, column: Axis, depth: Axis, others: Sequence[Expr]
) -> CodedWeight | Declined:
    """`element` is in terms of the two axes. `others` are the function's remaining expressions."""
    are_constants = all(is_constant(func, load.source) for load in ir.loads([element]))
    are_constants &= not set(func.params).intersection(ir.variables([element]))
    if isinstance(element, TensorLoad) and not ir.loads(list(element.indices)):
        if not _is_at(element, column, depth):
            return Declined(f"the elements of {element.source.name} do not lie in order along K")
        code, whole = Var("code", ir.dtype_of(element)), Axis(Var("group", "int32"), 1)
        bits = 8 * ir.bytes_of(ir.dtype_of(element))
        return CodedWeight(bits, code, element, whole, {}, code, element.source, True, are_constants, None)

    runs = (_run_length(load, column, depth) for load in ir.loads([element]))
    size = reduce(gcd, (run for run in runs if run > 1), depth.extent)
    grouped, group, place = _in_groups(element, column, depth, size)
    code = Var("code", "int32")
    if size < _SMALLEST_GROUP or (found := _split(grouped, place.var, code)) is None:
        return NOT_CODED
    bits, stored, value = found
    stored = ir.substitute([stored], {group.var: depth.var // size, place.var: depth.var % size})[0]
    if not (tensors := [load.source for load in ir.loads([stored])]):
        return NOT_CODED
    tensor = max(tensors, key=lambda each: prod(ir.shape_of(each)))
    is_shared = any(load.source.same_as(tensor) for load in ir.loads([value, *others]))
    can_pack = are_constants and not is_shared and depth.extent * bits % WORD_BITS == 0
    packing = _in_order(func, tensor, stored, bits, column, depth) if can_pack else None
    value, terms = _with_terms_apart(value, code)
    is_in_order = _lies_in_order(stored, tensor, bits, column, depth)
    return CodedWeight(bits, code, stored, group, terms, value, tensor, is_in_order, are_constants, packing)


def _in_groups(value: Expr, column: Axis, depth: Axis, size: int) -> tuple[Expr, Axis, Axis]:
    """`value` in terms of a group of `size` elements and of a place in that group, with those two axes."""
    group, place = Axis(Var("group", "int32"), depth.extent // size), Axis(Var("place", "int32"), size)
    position = place.var if group.extent == 1 else group.var * size + place.var
    value = ir.substitute([value], {depth.var: position})[0]
    return with_simple_divisions(value, (column, group, place)), group, place


def _run_length(load: TensorLoad, column: Axis, depth: Axis) -> int:
    """The size of the largest groups within which a load stays at one element, or 1 if they are too small."""
    for size in range(depth.extent - depth.extent % _SMALLEST_GROUP, 0, -_SMALLEST_GROUP):
        if depth.extent % size == 0:
            grouped, _, place = _in_groups(load, column, depth, size)
            if place.var not in ir.variables([grouped]):
                return size
    return 1


def _split(element: Expr, place: Var, code: Var) -> tuple[int, Expr, Expr] | None:
    """The code's width, the expression that fetches it, and the element in terms of `code` and not of `place`."""
    nodes: list[Expr] = []
    tvm_ffi.structural_walk([element], (Expr, nodes.append), order="post")
    moving = [node for node in dict.fromkeys(nodes) if ir.is_integer(node) and place in ir.variables([node])]
    for bits in (4, 8):
        for node in filter(lambda node: ir.loads([node]), moving):
            low, high = span_of(node)
            if high - low >= 1 << bits:
                continue
            half, number = 1 << (bits - 1), node.astype("int32")
            if low >= 0 and high < 2 * half:
                stored, meant = number, code
            elif low >= -half and high < half:  # the code is the number's own bits, in two's complement
                stored, meant = number & (2 * half - 1), (code ^ half) - half
            elif max(-low, high) < 2**31:
                stored, meant = number - low, code + low
            else:
                continue
            value = ir.replace_part(element, node, meant.astype(ir.dtype_of(node)))
            if place not in ir.variables([value]):
                return bits, stored, value
    return _split_choice(element, place, code)


def _split_choice(element: Expr, place: Var, code: Var) -> tuple[int, Expr, Expr] | None:
    """Split an element whose halves of a byte are decoded alike, and only then interleaved."""
    for choice in ir.find_all([element], tirx.Select, Call):
        if (parts := ir.as_choice(choice)) is None or place not in ir.variables([choice]):
            continue
        condition, *sides = parts
        first, second = (_split(side, place, code) for side in sides)
        if first and second and first[0] == second[0] and structural_equal(first[2], second[2]):
            value = ir.replace_part(element, choice, first[2])
            if place not in ir.variables([value]):
                return first[0], tirx.if_then_else(condition, first[1], second[1]), value
    return None


def _with_terms_apart(value: Expr, code: Var) -> tuple[Expr, dict[Var, Expr]]:
    """Put a variable in the place of each largest part that does not depend on the code, and is not a number."""
    terms: dict[Var, Expr] = {}
    while True:
        parts = (node for node in ir.find_all([value], Expr) if _is_a_term(node, code, terms))
        if (part := next(parts, None)) is None:
            return value, terms
        part = ir.without_widening(part)
        terms[variable := Var(f"term{len(terms)}", ir.dtype_of(part))] = part
        value = ir.replace_part(value, part, variable)


def _is_a_term(node: Expr, code: Var, terms: dict[Var, Expr]) -> bool:
    if not ir.is_scalar(node):
        return False
    variables = set(ir.variables([node]))
    return code not in variables and variables.isdisjoint(terms) and bool(variables or ir.loads([node]))


def _lies_in_order(stored: Expr, tensor: Var, bits: int, column: Axis, depth: Axis) -> bool:
    count = 8 * ir.bytes_of(ir.dtype_of(tensor)) // bits  # of codes in one element of the tensor
    if not count or depth.extent % count:
        return False
    element = Axis(Var("element", "int32"), depth.extent // count)
    for place in range(count):
        one = ir.substitute([stored], {depth.var: element.var * count + place})[0]
        field = bit_field(analyzer_over((column, element)).simplify(one))
        if field is None or (field.start, field.width, field.is_signed) != (place * bits, bits, False):
            return False
        if not field.load.source.same_as(tensor) or not _is_at(field.load, column, element):
            return False
    return True


def _is_at(load: TensorLoad, column: Axis, along: Axis) -> bool:
    """Whether a load reads a compact matrix with these two axes."""
    offset = ir.flat_index(load.source, list(load.indices))
    wanted = column.var.astype(ir.dtype_of(offset)) * along.extent + along.var.astype(ir.dtype_of(offset))
    return ir.is_zero(analyzer_over((column, along)).simplify(offset - wanted))


def _in_order(func: tirx.PrimFunc, tensor: Var, stored: Expr, bits: int, column: Axis, depth: Axis) -> Preparation:
    count = WORD_BITS // bits
    shape = column.extent, depth.extent // count
    return packed_codes(func.params, tensor, stored, bits, (column, depth), shape, lambda i, j, n: (i, j * count + n))
