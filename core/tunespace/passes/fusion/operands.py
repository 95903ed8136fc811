"""The operands that a product computes in its own kernel: a weight that it decodes, and a few rows that it normalises.

Either is left inside the product only where a kernel rule of the space takes the result.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from tunespace.api import Declined, PassContext
from tunespace.kit import ops
from tunespace.kit.ops import Kind, Value
from tunespace.passes.fusion.rows import rows_of
from tunespace.passes.fusion.storage import under_reshapes
from tunespace.passes.traffic import Readers, bytes_in

_LIGHT = (Kind.ELEMENTWISE, Kind.MOVEMENT, Kind.GENERATED)
_VIEWS = ("reshape", "strided_slice", "broadcast_to")
_FEW_ROWS = 4  # every block of the product repeats the work on them, which has to cost less than a launch
_MOST_STEPS = 48  # that make the rows


@dataclass(frozen=True)
class _Region:
    """Some values that a product would compute itself, and the tensors that it would read for that."""

    inside: frozenset[Value]
    tensors: tuple[Value, ...]


def with_operands_computed(
    values: Sequence[Value],
    readers: Readers,
    roots: Collection[Value],
    ends: Mapping[Value, Value],
    stored: set[Value],
    context: PassContext,
) -> set[Value]:
    """`stored` without the values that products now compute, and with the tensors that they read instead."""
    kept = {*roots, *(end for anchor, end in ends.items() if anchor.op.kind in (Kind.PRODUCT, Kind.OPAQUE))}

    def choices(product: Value, plain: Sequence[_Region]) -> Iterator[tuple[Sequence[_Region], str]]:
        """The ways to compute more inside a product than it would otherwise, the most first."""
        decoded = [_decoding(operand, ends, roots) for operand in product.inputs]
        regions = [own or usual for own, usual in zip(decoded, plain, strict=True)]
        rows = None if decoded[0] else _making_of_rows(product, readers, stored, kept)
        # Rows that are picked from a tensor of a symbolic size would make the product a task for each such size.
        if rows and not stored.isdisjoint(rows.inside) and not ops.symbols_in(x.shape for x in rows.tensors):
            yield [rows, regions[1]], "computes the rows inside the product"
        if any(decoded):
            yield regions, "decodes the weight inside the product"
        if all(decoded):  # the rows come from integers too, as those of a quantised embedding do
            yield [plain[0], regions[1]], "decodes the weight inside the product"

    inside, tensors = set[Value](), set[Value]()
    for anchor in (value for value in values if value.op.kind in (Kind.PRODUCT, Kind.OPAQUE)):
        regions = [_region(operand, lambda value: under_reshapes(value) not in stored) for operand in anchor.inputs]
        is_a_product_of_floats = anchor.op.name == "matmul" and anchor.is_float
        for (left, right), what in choices(anchor, regions) if is_a_product_of_floats else ():
            answer = context.is_served(anchor, list(dict.fromkeys(left.tensors + right.tensors)))
            context.report(anchor, answer if isinstance(answer, Declined) else what)
            if answer:
                regions = [left, right]
                inside |= left.inside | right.inside
                break
        tensors.update(under_reshapes(tensor) for region in regions for tensor in region.tensors)
    # Any other reader of a decoded weight, such as a tied embedding, decodes the part that it needs.
    return (stored - inside) | tensors


def _region(operand: Value, is_inside: Callable[[Value], bool]) -> _Region:
    inside, tensors, pending = set[Value](), dict[Value, None](), [operand]
    while pending:
        value = pending.pop()
        if ops.is_literal(value) or value in inside:
            continue
        if value.op.kind not in (Kind.STORED, Kind.OPAQUE) and is_inside(value):
            inside.add(value)
            pending += value.inputs
        else:
            tensors[value] = None
    return _Region(frozenset(inside), tuple(tensors))


def _decoding(operand: Value, ends: Mapping[Value, Value], roots: Collection[Value]) -> _Region | None:
    """The steps that make a matrix of floats from integers, if all that they read is smaller than the matrix.

    A constant that is only widened counts too.
    """
    region = _region(operand, lambda value: value.op.kind in _LIGHT and value not in ends and value not in roots)
    largest = max(region.tensors, key=bytes_in, default=operand)
    is_smaller = sum(map(bytes_in, region.tensors)) < bytes_in(operand)
    is_widened = largest.op.name == "constant" and all(x.op.name in ("cast", "transpose") for x in region.inside)
    return region if is_smaller and (is_widened if largest.is_float else largest.dtype != "bool") else None


def _making_of_rows(
    product: Value, readers: Readers, stored: Collection[Value], kept: Collection[Value]
) -> _Region | None:
    """The steps that make a product's few rows, and that nothing else reads. `kept` are in memory in any case."""
    rows = product.inputs[0]
    if not isinstance(rows.count, int) or rows.count > _FEW_ROWS * rows.shape[-1]:
        return None
    own, pending = {product}, [rows]
    for value in pending:
        is_a_row_sum = value.op.kind is Kind.REDUCTION and (rows_of(value) or [None])[-1] == (rows.shape[-1], True)
        is_light = value.op.kind is Kind.ELEMENTWISE or value.op.name in _VIEWS or is_a_row_sum
        if is_light and value not in own and value not in kept and own.issuperset(readers[value]):
            own.add(value)
            pending += value.inputs
    if len(own) > _MOST_STEPS:
        return None
    return _region(
        rows, lambda value: value in own or (value.op.kind in _LIGHT and under_reshapes(value) not in stored)
    )
