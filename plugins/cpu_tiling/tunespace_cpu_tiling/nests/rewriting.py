"""Replace a reduction by several nests that compute the same, and suit a CPU better."""

from dataclasses import replace
from math import gcd

from tvm import tirx
from tvm.ir import Expr, Var

from tunespace.api import Target
from tunespace.kit import Axes, ir, largest, place_values, size_of, smallest
from tunespace_cpu_tiling.nests.nest import ZERO, Nest, Slide, move_together, new_axis, new_buffer
from tunespace_cpu_tiling.nests.vectors import lane_axis, lanes_for

_PARTS_PER_CORE = 4
_LEAST_PART = 1 << 14  # terms that repay waking a thread
_LEAST_ROW = 256  # results side by side that a thread should have, for its reads to be runs of some length


def into_new_buffer(axes: Axes, value: Expr) -> Nest:
    """The nest that stores `value` in a compact buffer of its own, in the order of `axes`."""
    steps = place_values([axis.extent for axis in axes])
    offset = sum((axis.var * step for axis, step in zip(axes, steps, strict=True)), ZERO)
    return Nest(axes, new_buffer(size_of(axes), ir.dtype_of(value)), offset, value)


def _stored(nest: Nest) -> Expr:
    return tirx.BufferLoad(nest.buffer, [nest.offset])


def in_parts(nest: Nest, target: Target) -> list[Nest]:
    """Give a reduction with too few results for the threads partial results, which further nests then combine."""
    if nest.fold is None or not nest.terms or target.cores == 1:
        return [nest]
    lanes, longest = lanes_for(nest, target), max(nest.terms, key=lambda axis: largest(axis.extent))
    along = lane_axis(nest, lanes)
    tasks = largest(size_of(nest.axes)) // (min(largest(along.extent), _LEAST_ROW) if along in nest.axes else 1)
    fewest_terms = smallest(longest.extent)
    wanted = min(-(-_PARTS_PER_CORE * target.cores // tasks), nest.work // tasks // _LEAST_PART, fewest_terms // 2)
    if tasks >= 2 * target.cores or tasks % target.cores == 0 or wanted < 2:
        return [nest]
    length = fewest_terms // wanted
    length -= length % lanes if length > lanes else 0

    def folded(first: Expr, count: int, parts: Axes) -> Nest:
        shorter = new_axis(count)
        part = nest.with_axis(longest, (shorter,), first + shorter.var)
        return replace(into_new_buffer((*parts, *nest.axes), part.value), terms=part.terms, fold=nest.fold)

    part = new_axis(longest.extent // length)
    partial = folded(part.var * length, length, (part,))
    if not (left_over := longest.extent % length):
        return [partial, replace(nest, value=_stored(partial), terms=(part,), slides=())]
    most = replace(into_new_buffer(nest.axes, _stored(partial)), terms=(part,), fold=nest.fold)
    rest = folded(ZERO + (longest.extent - left_over), left_over, ())
    both = Nest(nest.axes, nest.buffer, nest.offset, nest.fold.combine(_stored(most), _stored(rest)))
    return [partial, most, rest, both]


def image_of(nest: Nest) -> Expr | None:
    """The part of a reduction's term that its windows slide over: a pool's whole term, or a filter's other factor."""
    if not nest.slides or len({slide.output for slide in nest.slides}) < len(nest.slides):
        return None
    if any(gcd(slide.stride, slide.dilation) not in (slide.stride, slide.dilation) for slide in nest.slides):
        return None
    for part in (nest.value, *((nest.value.a, nest.value.b) if isinstance(nest.value, tirx.Mul) else ())):
        slides_over_it = all(move_together(part, s.output, s.stride, s.tap, s.dilation) for s in nest.slides)
        if slides_over_it and all(slide.output.var in ir.variables([part]) for slide in nest.slides):
            return part
    return None


def strip_slide(nest: Nest) -> Slide:
    """The slide along which results are cut into strips: the outermost."""
    return max(nest.slides, key=lambda slide: largest(abs(nest.strides[slide.output][0] or 0)))


def with_image_copied(nest: Nest) -> list[Nest]:
    """Compute a window's image first, padding and all, so that no tap has a condition or repeats any arithmetic.

    The copy has its dimensions in the order of the result's.
    """
    if (image := image_of(nest)) is None:
        return [nest]
    used, slides = set(ir.variables([image])), {slide.output: slide for slide in nest.slides}
    lone_terms = [axis for axis in nest.terms if all(slide.tap is not axis for slide in nest.slides)]
    results = sorted(nest.axes, key=lambda axis: -largest(abs(nest.strides[axis][0] or 0)))
    first_slide = min(map(results.index, slides))
    axes, at, read_at = [], dict[Var, Expr](), {}
    for axis in (*results[:first_slide], *lone_terms, *results[first_slide:]):
        if (slide := slides.get(axis)) is not None:
            unit = gcd(slide.stride, slide.dilation)
            stride, dilation = slide.stride // unit, slide.dilation // unit
            axes.append(place := new_axis((axis.extent - 1) * stride + (slide.tap.extent - 1) * dilation + 1))
            moving, resting = (slide.tap, axis) if dilation == 1 else (axis, slide.tap)
            at |= {moving.var: place.var, resting.var: ZERO}
            read_at[place.var] = axis.var * stride + slide.tap.var * dilation
        elif axis.var in used:
            axes.append(axis)
    copy = into_new_buffer(tuple(axes), ir.substitute([image], at)[0])
    (element,) = ir.substitute([_stored(copy)], read_at)
    if not image.same_as(nest.value):
        element = element * (nest.value.b if image.same_as(nest.value.a) else nest.value.a)
    return [copy, replace(nest, value=element)]


def in_strips(nests: list[Nest], rows: int) -> list[Nest]:
    """Cut the results of a window into strips of `rows` rows, and those of the nests that follow it likewise."""
    window = next(nest for nest in nests if image_of(nest) is not None)
    slide, rewritten = strip_slide(window), []
    if slide.output.extent % rows:  # no strip divides a run-time size
        return nests
    strides = {window.buffer: window.strides[slide.output][0]}
    for nest in nests:
        moves = {axis: zip(nest.accesses, nest.strides[axis], strict=True) for axis in nest.axes}
        same_rows = (
            axis
            for axis, accesses in moves.items()
            if axis.extent == slide.output.extent
            and any(strides.get(buffer, 0) == (step or -1) for (buffer, _), step in accesses)
        )
        if (axis := next(same_rows, None)) is None or rows == axis.extent:
            rewritten.append(nest)
            continue
        strides[nest.buffer], strip, row = nest.strides[axis][0], new_axis(axis.extent // rows), new_axis(rows)
        slides = tuple(replace(each, output=row) if each.output is axis else each for each in nest.slides)
        rewritten.append(replace(nest.with_axis(axis, (strip, row), strip.var * rows + row.var), slides=slides))
    return rewritten
