"""Cut a group of nests into tasks, and write the loop over those."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil

import tvm.tirx.script.builder as T
from tvm import tirx
from tvm.ir import Expr, TensorLoad, Var
from tvm_ffi import structural_map

from tunespace.api import Target
from tunespace.kit import Axes, Axis, RunTimeSize, analyzer_over, coordinates, ir, largest, size_of, smallest
from tunespace_cpu_tiling.building import thread_share
from tunespace_cpu_tiling.nests.grouping import Group
from tunespace_cpu_tiling.nests.nest import ZERO, Nest, new_axis
from tunespace_cpu_tiling.nests.vectors import lanes_for
from tunespace_cpu_tiling.nests.writing import Span, write_nest, write_span

_LEAST_PARALLEL_WORK = 1 << 14  # below this, waking the threads costs more than it saves
_LEAST_TASK = 1 << 10
_TASKS_PER_CORE = 4
_FEWEST_SPANS = 8  # of a run-time size. They cannot be made even, and the last repeats part of the one before it
_LONGEST_RUN = 512  # contiguous elements that a task reads at the least, if it reads many such runs


@dataclass(frozen=True)
class Tasks:
    """Each task has one point of `outer`, a span of `cut`, and the whole of the group's other axes."""

    group: Group
    outer: Axes
    cut: Axis | None
    length: int
    private: frozenset[Var]
    """The buffers that only this group uses. Each thread has just one task's part of them."""

    @staticmethod
    def of(group: Group, private: frozenset[Var], elements: int, target: Target) -> "Tasks":
        """Tasks whose largest nest has about `elements` iterations, or fewer if the threads need more tasks."""
        if target.cores > 1:
            elements = min(elements, max(_LEAST_TASK, group.work // (_TASKS_PER_CORE * target.cores)))
        axes = sorted(group.shared, key=lambda axis: (group.nearest_stride(axis), largest(axis.extent)), reverse=True)
        lanes, inside = max(lanes_for(nest, target) for nest in group.nests), group.work // largest(size_of(axes))
        while axes:
            cut = axes.pop()
            length, unit = max(1, elements // inside), lanes if group.nearest_stride(cut) == 1 else 1
            extent, around = largest(cut.extent), largest(size_of(axes))
            if unit > 1 and not any(nest.slides for nest in group.nests):
                length = max(length, min(_LONGEST_RUN, extent * around // target.cores, elements // 64))
            even = ceil(extent / ceil(extent / max(length, unit)) / unit) * unit
            if even < extent and isinstance(cut.extent, RunTimeSize):
                even = min(even, ceil(smallest(cut.extent) / _FEWEST_SPANS / unit) * unit)
            if even < extent and even <= smallest(cut.extent):
                return Tasks(group, tuple(axes), cut, even, private)
            inside *= extent
        return Tasks(group, (), None, 1, private)

    @property
    def spans(self) -> int:
        return ceil(self.cut.extent / self.length) if self.cut else 1

    @property
    def count(self) -> int:
        return size_of(self.outer) * self.spans

    @cached_property
    def cuts_rows(self) -> bool:
        """Whether a task reads only a part of each contiguous run."""
        return self.cut is not None and self.group.nearest_stride(self.cut) == 1

    @property
    def share(self) -> float:
        """The part of the group's work that one task does."""
        return (self.length / self.cut.extent if self.cut else 1) / size_of(self.outer)

    @cached_property
    def _digits(self) -> dict[Var, list[tuple[int, Axis]]]:
        """For each private buffer: the stride in it of each axis that tasks divide, the smallest first."""
        divided, digits = (*self.outer, *filter(None, [self.cut])), {}
        for nest in (nest for nest in self.group.nests if nest.buffer in self.private):
            strides = ((nest.strides[axis][0] or 0, axis) for axis in divided)
            digits[nest.buffer] = sorted(strides, key=lambda digit: largest(digit[0]))
        return digits

    def write(self, memory: Mapping[Var, Var], target: Target, vectors: int) -> None:
        """`memory` has the real buffer for each that is not private."""
        is_worth_threads = sum(nest.work for nest in self.group.nests) >= _LEAST_PARALLEL_WORK
        spans = new_axis(self.spans)
        with thread_share(self.count, target.cores if is_worth_threads else 1) as (first, count):
            own = {
                buffer: T.alloc_buffer((self._private_size(buffer),), ir.dtype_of(buffer)) for buffer in self._digits
            }
            with T.serial(count) as number:
                at = {
                    name: T.Bind(value)
                    for name, value in coordinates((*self.outer, spans), first + number, truncate=True).items()
                }
                last = self.cut.extent - self.length if self.cut else 0  # the last span moves back to end at the edge
                start = T.Bind(tirx.min(at[spans.var] * self.length, last))
                for nest in self.group.nests:
                    part = self._in_private_parts(nest, start).substituted({**memory, **own, **at})
                    part = replace(part, axes=tuple(axis for axis in part.axes if axis not in self.outer))
                    if self.cut is None:
                        write_nest(part, target, vectors)
                    else:
                        starts = [] if isinstance(last, RunTimeSize) else [*range(0, last, self.length), last]
                        write_span(part, Span(self.cut, self.length, start, starts), target, vectors)

    def _private_size(self, buffer: Var) -> int:
        return largest(ir.shape_of(buffer)[0] // size_of([axis for _, axis in self._digits[buffer]])) * self.length

    def _in_private_parts(self, nest: Nest, start: Var) -> Nest:
        """The nest with its offsets into private buffers changed to those into one task's part."""
        analyzer = analyzer_over(nest.axes + nest.terms)

        def moved(buffer: Var, offset: Expr) -> Expr:
            (rest,) = ir.substitute([offset], {axis.var: ZERO for _, axis in self._digits[buffer]})
            result, below, scale = ZERO, 1, 1
            for stride, axis in self._digits[buffer]:
                result += analyzer.simplify(rest % stride // below) * scale
                below, scale = stride * axis.extent, scale * stride // below
                if axis is self.cut:
                    result, scale = result + (axis.var - start) * scale, scale * self.length
            return result + analyzer.simplify(rest // below) * scale

        def moved_load(load: TensorLoad) -> Expr:
            is_private = load.source in self.private
            return tirx.BufferLoad(load.source, [moved(load.source, load.indices[0])]) if is_private else load

        offset = moved(nest.buffer, nest.offset) if nest.buffer in self.private else nest.offset
        return replace(nest, offset=offset, value=structural_map([nest.value], (TensorLoad, moved_load))[0])


def private_buffers(group: Group, groups: list[Group], tensors: Mapping[Var, Var]) -> frozenset[Var]:
    """The buffers that a group fills completely, and that are no parameters and no concern of the other groups."""
    elsewhere = {
        buffer for other in groups if other is not group for nest in other.nests for buffer, _ in nest.accesses
    }
    filled = (nest for nest in group.nests if size_of(nest.axes) == ir.shape_of(nest.buffer)[0])
    forwards = (nest.buffer for nest in filled if all((nest.strides[axis][0] or 0) > 0 for axis in nest.axes))
    return frozenset(forwards) - elsewhere - tensors.keys()
