"""Read a function as a list of nests, each of which alone writes one buffer."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import product

from tvm import s_tir, tirx
from tvm.ir import Call, Expr, Var
from tvm_ffi import structural_equal, structural_map

from tunespace.api import Declined
from tunespace.kit import Axes, Linear, analyzer_over, ir, largest
from tunespace_cpu_tiling.nests.blocks import plain_blocks
from tunespace_cpu_tiling.nests.flattening import FlatBuffers, check_buffers, flattened, narrowed
from tunespace_cpu_tiling.nests.grouping import Group
from tunespace_cpu_tiling.nests.nest import ZERO, Fold, Nest, Slide, new_axis

_NEUTRAL = {tirx.Add: 0, tirx.Mul: 1, tirx.Max: None, tirx.Min: None}  # a maximum may meet its start many times


@dataclass(frozen=True)
class Nests:
    """A whole function."""

    nests: tuple[Nest, ...]
    parameters: tuple[Var, ...]
    tensors: dict[Var, Var]
    """The parameter for which each flat buffer stands. The nests' other buffers are the function's own."""
    groups: dict[int | None, list[Group]] = field(default_factory=dict)
    """The groups for each size of strip that has been asked for. Many settings share them."""


def read_nests(func: tirx.PrimFunc) -> Nests | Declined:
    tensors = [*filter(ir.is_buffer, func.params), *func.body.block.alloc_buffers]
    if isinstance(refusal := check_buffers(tensors), Declined):
        return refusal
    if isinstance(blocks := plain_blocks(func), Declined):
        return blocks
    flat, nests, written = FlatBuffers(), [], [block.body.buffer for block in blocks]
    for block in blocks:
        if isinstance(nest := _nest_of(block, flat), Declined):
            return Declined(f"block {block.name_hint} {nest.reason}")
        if flat[block.body.buffer] in {buffer for buffer, _ in nest.accesses[1:]}:
            return Declined(f"block {block.name_hint} reads the tensor that it writes")
        nests.append(nest)
    if not set(flat) <= {*func.params, *written}:
        return Declined("it reads a buffer that nothing fills")
    return Nests(tuple(nests), tuple(func.params), {flat[each]: each for each in func.params if each in flat})


def _nest_of(block: s_tir.SBlock, flat: FlatBuffers) -> Nest | Declined:
    spatial, reduced, store = ir.spatial_axes(block), ir.reduced_axes(block), block.body
    if len(spatial + reduced) != len(block.iter_vars) or any(ir.constant(each.dom.min) for each in block.iter_vars):
        return Declined("has an axis that is neither independent nor reduced, or does not start at zero")
    if any(getattr(call.op, "name", "").endswith("extern") for call in ir.find_all([store.value], Call)):
        return Declined("calls an external function")
    if isinstance(found := _term_and_fold(block), Declined):
        return found
    extents = {each.var: ir.integer(each.dom.extent) for each in block.iter_vars}
    own = {variable: new_axis(extent) for variable, extent in extents.items() if extent != 1}
    values = {each.var: own[each.var].var if each.var in own else ZERO for each in block.iter_vars}
    axes, terms = (tuple(own[each.var] for each in some if each.var in own) for some in (spatial, reduced))
    target, value = ir.substitute_cast([tirx.BufferLoad(store.buffer, store.indices), found[0]], values)
    slides = tuple({slide.tap: slide for slide in _slides_in(value, axes, terms)}.values())
    target, value = (flattened(each, axes + terms, flat) for each in (target, value))
    if not is_one_to_one(target.indices[0], axes):
        return Declined("does not write each of its results to a fixed place of its own")
    return _without_divisions(Nest(axes, target.source, target.indices[0], value, terms, found[1], slides))


def _term_and_fold(block: s_tir.SBlock) -> tuple[Expr, Fold | None] | Declined:
    store, value = block.body, block.body.value
    if block.init is None:
        return Declined("adds to its output's earlier values") if ir.reduced_axes(block) else (value, None)
    start, own = getattr(block.init, "value", None), tirx.BufferLoad(store.buffer, store.indices)
    if type(value) in _NEUTRAL and isinstance(start, tirx.FloatImm | tirx.IntImm):
        is_neutral = _NEUTRAL[type(value)] in (None, start.value) and structural_equal(block.init.indices, own.indices)
        for total, term in ((value.a, value.b), (value.b, value.a)):
            if is_neutral and structural_equal(total, own) and block.init.buffer.same_as(store.buffer):
                return term, Fold(type(value), start)
    return Declined("is no plain sum, product, maximum or minimum")


def _slides_in(value: Expr, axes: Axes, terms: Axes) -> Iterator[Slide]:
    """Each pair of a result's axis and a reduced one that together index some dimension of a tensor."""
    analyzer = analyzer_over(axes + terms)
    for index in (index for load in ir.loads([value]) for index in load.indices):
        if (form := Linear.of(narrowed(index, analyzer), axes + terms)) is not None:
            pairs = [(output, tap) for output, tap in product(axes, terms) if form[output] > 0 and form[tap] > 0]
            yield from (Slide(output, form[output], tap, form[tap]) for output, tap in pairs if len(pairs) == 1)


def is_one_to_one(offset: Expr, axes: Axes) -> bool:
    if (form := Linear.of(offset, axes)) is None:
        return False
    reach = 0
    for axis in sorted(axes, key=lambda axis: largest(abs(form[axis]))):
        if abs(form[axis]) <= reach:
            return False
        reach += abs(form[axis]) * (axis.extent - 1)
    return True


def _without_divisions(nest: Nest) -> Nest:
    """Split each axis that an index divides by a factor of its extent, as the index of a reshaped tensor does."""
    analyzer = analyzer_over(nest.axes + nest.terms)

    def simplified(division: Expr) -> Expr:
        return (
            analyzer.simplify(division) if ir.dtype_of(division) == "int32" and not ir.loads([division]) else division
        )

    nest = replace(nest, value=structural_map([nest.value], ((tirx.FloorDiv, tirx.FloorMod), simplified))[0])
    # A clamped index has no even stride in either part, so it is better gathered along the whole axis.
    clamps = [each for each in ir.find_all([nest.value], tirx.Min, tirx.Max) if not ir.loads([each])]
    clamped = set(ir.find_all(clamps, tirx.FloorDiv, tirx.FloorMod))
    divisions = [each for each in ir.find_all([nest.value], tirx.FloorDiv, tirx.FloorMod) if each not in clamped]
    for division, axis in product(divisions, nest.axes + nest.terms):
        form, divisor = Linear.of(division.a, nest.axes + nest.terms), ir.constant(division.b) or 0
        if form is None or form[axis] <= 0 or divisor % form[axis]:
            continue
        if (period := divisor // form[axis]) not in (1, axis.extent) and period > 0 and axis.extent % period == 0:
            outer, inner = new_axis(axis.extent // period), new_axis(period)
            return _without_divisions(nest.with_axis(axis, (outer, inner), outer.var * period + inner.var))
    return nest
