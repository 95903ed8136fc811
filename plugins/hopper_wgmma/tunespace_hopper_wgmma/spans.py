"""An array as the dimensions of a tensor map, or the reason why TMA cannot address it."""

from dataclasses import dataclass, replace

from tunespace.api import Declined
from tunespace.kit import Axes, Axis, Linear, common_divisor
from tunespace_hopper_wgmma.arrays import VECTOR_BYTES, Array, along, leaves, weighted_sum
from tunespace_hopper_wgmma.instruction import ROW_BYTES

_MAX_RANK = 5
_MAX_STEP = 8  # elements that a box may step over along one dimension


@dataclass(frozen=True)
class Span:
    """One dimension of a tensor map."""

    index: Linear
    extent: int
    stride: int
    axis: Axis | None = None
    """The axis along which a box reaches, if any does in this dimension."""

    @property
    def step(self) -> int:
        return self.index[self.axis] if self.axis else 1


@dataclass(frozen=True, eq=False)
class Spans:
    array: Array
    start: int
    """The element at which the map begins."""
    each: tuple[Span, ...]
    """Innermost first."""


def spans_of(array: Array, line: Axis, boxed: Axes) -> Spans | Declined:
    """The map for storing boxes that are contiguous along `line`, and that reach along the axes `boxed` too."""
    return _within_rank(_exact_spans(array, line, boxed))


def load_spans(array: Array, line: Axis, boxed: Axes) -> Spans | Declined:
    """The same for loading them. To save a dimension, a box may bring rows beyond an axis's end, which go unused."""
    found = _exact_spans(array, line, boxed)
    if isinstance(found, Spans) and len(found.each) > _MAX_RANK:
        whole = (
            replace(each, is_guarded=True)
            if any(each.index[axis] for axis in boxed) and not each.index[line] and not leaves(each.index, each.extent)
            else each
            for each in array.dimensions
        )
        found = _exact_spans(replace(array, dimensions=tuple(whole)), line, boxed)
    if isinstance(found, Spans) and len(found.each) > _MAX_RANK and line.extent * array.element_bytes % ROW_BYTES == 0:
        first, *others, last = found.each  # no line crosses the end of its axis, so the rest can lie along it
        if last.axis is None and not any(guard.index is last.index for guard in array.guards):
            index = weighted_sum([(first.index, 1), (last.index, last.stride)])
            found = replace(found, each=(Span(index, index.bounds[1] + 1, 1, line), *others))
    return _within_rank(found)


def _within_rank(found: Spans | Declined) -> Spans | Declined:
    return Declined("has too many dimensions") if isinstance(found, Spans) and len(found.each) > _MAX_RANK else found


def _exact_spans(array: Array, line: Axis, boxed: Axes) -> Spans | Declined:
    """The dimensions of a map, however many it takes.

    A guarded dimension stays as it is, so that TMA's zero fill is its padding. Each other axis of a box gets a
    dimension with its exact extent, so that nothing beyond it is read or written. All that is left shares one more.
    """
    guards = array.guards
    free = weighted_sum((each.index, each.stride) for each in array.dimensions if not each.is_guarded)
    if (free[line] != 1 and line.extent != 1) or array.is_guarded_along(line):
        return Declined("is contiguous along neither of its axes")
    spans = [Span(along(line), line.extent, 1, line)]
    for axis in reversed(boxed):
        holders = [guard for guard in guards if guard.index[axis]]
        if not holders:  # a single row is never stepped over, so any stride will do for it
            spans.append(Span(along(axis), axis.extent, free[axis] if axis.extent != 1 else array.lanes, axis))
            continue
        guard, *others = holders
        is_shared = sum(bool(guard.index[other]) for other in boxed) > 1
        if others or free[axis] or is_shared or not 0 < guard.index[axis] <= _MAX_STEP:
            return Declined("is padded along an axis that a box cannot follow")
        spans.append(Span(guard.index, guard.extent, guard.stride, axis))
    spans += [Span(each.index, each.extent, each.stride) for each in guards if not any(each.index[x] for x in boxed)]
    rest = {axis: factor for axis, factor in free.factors.items() if axis is not line and axis not in boxed}
    start = free.offset
    if unit := common_divisor(*rest.values()):
        index = Linear({axis: factor // unit for axis, factor in rest.items()}, start // unit)
        start %= unit
        spans.append(Span(index, index.bounds[1] + 1, unit))
    for span in spans[1:]:
        if (stride := span.stride * array.element_bytes) <= 0 or stride % VECTOR_BYTES:
            return Declined(f"has a stride of {stride} bytes; TMA needs multiples of {VECTOR_BYTES}")
    if start % array.lanes:
        return Declined(f"does not start at a multiple of {VECTOR_BYTES} bytes")
    return Spans(array, start, tuple(spans))
