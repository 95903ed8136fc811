"""The copies before the arithmetic: a task's part of the image, and the weight as panels."""

from collections.abc import Mapping, Sequence
from math import prod

import tvm.tirx.script.builder as T
from tvm import tirx
from tvm.ir import Expr, Var

from tunespace.api import Preparation, Target
from tunespace.kit import RunTimeSize, coordinates, ir, place_values, size_of, unravel
from tunespace_cpu_tiling.building import overhangs_of
from tunespace_cpu_tiling.conv.blocking import Blocking
from tunespace_cpu_tiling.conv.problem import Phases
from tunespace_cpu_tiling.nests.flattening import flattened
from tunespace_cpu_tiling.nests.nest import ZERO, Nest, new_axis
from tunespace_cpu_tiling.nests.writing import Span, write_nest, write_span

Place = Mapping[Var, Expr]
"""Values for the variables of some axes."""


def copy_image(blocking: Blocking, copy: Var, first: Place, memory: Mapping[Var, Var], target: Target) -> None:
    """Fill a task's copy of one chunk. `first` has the task's first position along each axis that it does not cover."""
    conv, sizes = blocking.conv, ir.shape_of(blocking.conv.image)
    starts = (sum((first.get(x.var, ZERO) * step for x, step in place.factors.items()), ZERO) for place in conv.places)
    indices = [start + place.offset for start, place in zip(starts, conv.places, strict=True)]
    axes, offset, at, span = [], ZERO, dict(first), None
    for dimension, step in zip(blocking.dimensions, place_values(blocking.copy_shape), strict=True):
        place, position = conv.places[dimension.position], dimension.position
        if stride := place[blocking.cut] // dimension.unit:
            # This axis runs over the whole image, so that the borders of the padding are at fixed places along it.
            last = (blocking.cut.extent - blocking.length) * stride
            axes.append(axis := new_axis(last + dimension.size))
            start = T.Bind(first[blocking.cut.var] * stride)
            every = [] if isinstance(axis.extent, RunTimeSize) else [*range(0, last, blocking.length * stride), last]
            span = Span(axis, dimension.size, start, every)
            indices[position] = ir.substitute([indices[position]], {first[blocking.cut.var]: ZERO})[0]
            offset, at[blocking.cut.var] = offset + (axis.var - start) * step, axis.var
        else:
            axes.append(axis := new_axis(dimension.size))
            offset += axis.var * step
            at |= {x.var: first.get(x.var, ZERO) + axis.var for x in blocking.pixels | blocking.steps if place[x]}
        indices[position] += axis.var * dimension.unit + dimension.lowest
    reaches = list(zip(indices, sizes, overhangs_of(conv.places, sizes), strict=True))
    inside = [index >= 0 for index, _, (before, _) in reaches if before]
    inside += [index < size for index, size, (_, after) in reaches if after]
    pixel = flattened(conv.pixel, conv.finish.axes + conv.steps, memory)
    element = flattened(tirx.BufferLoad(conv.image, indices), (), memory)
    (value,) = ir.substitute([pixel], {**at, conv.element: element})
    value = tirx.if_then_else(tirx.all(*inside), value, tirx.const(0, conv.dtype)) if inside else value
    nest = Nest(tuple(axes), copy, offset, value)
    write_nest(nest, target) if span is None else write_span(nest, span, target)


def panel_shape(blockings: Sequence[Blocking]) -> tuple[int, ...]:
    """The packed weight is `[phase, stack, chunk, panel, step, column]`. Zeros fill its last panel."""
    first, steps = blockings[0], max(prod(blocking.steps.values()) for blocking in blockings)
    return len(blockings), size_of(first.conv.stack), first.chunks, first.all_panels, steps, first.width


def _weight_at(blocking: Blocking, stack: Expr, chunk: Expr, steps: Sequence[Expr], column: Expr) -> Expr:
    conv = blocking.conv
    at = coordinates(conv.stack, stack, truncate=True) | {conv.outputs.var: column}
    for axis, step in zip(blocking.steps, steps, strict=True):
        at[axis.var] = chunk * blocking.depth + step if axis is conv.channels else step
    (weight,) = ir.substitute([conv.weight], at)
    is_ragged = conv.outputs.extent % blocking.width
    return tirx.if_then_else(column < conv.outputs.extent, weight, tirx.const(0, conv.dtype)) if is_ragged else weight


def weight_preparation(problem: Phases, blockings: Sequence[Blocking]) -> Preparation:
    """The packing of a constant weight, which is done ahead of the calls."""

    def element(phase: Expr, stack: Expr, chunk: Expr, panel: Expr, step: Expr, column: Expr) -> Expr:
        value = tirx.const(0, blockings[0].conv.dtype)
        for number, blocking in enumerate(blockings):
            lengths = list(blocking.steps.values())
            steps = unravel(step, lengths, truncate=True)
            weight = _weight_at(blocking, stack, chunk, steps, panel * blocking.width + column)
            value = tirx.if_then_else(tirx.all(tirx.EQ(phase, ZERO + number), step < prod(lengths)), weight, value)
        return value

    return Preparation.of(problem.parameters, problem.constant, panel_shape(blockings), element)


def pack_weight(blockings: Sequence[Blocking], packed: Var, memory: Mapping[Var, Var], target: Target) -> None:
    """The packing of any other weight, at the start of each call."""
    _, *grid, steps, width = panel_shape(blockings)
    for phase, blocking in enumerate(blockings):
        lengths, columns = list(blocking.steps.values()), new_axis(blocking.all_panels * width)
        axes, stack, chunk = tuple(map(new_axis, lengths)), new_axis(grid[0]), new_axis(grid[1])
        weight = _weight_at(blocking, stack.var, chunk.var, [axis.var for axis in axes], columns.var)
        weight = flattened(weight, (stack, chunk, *axes, columns), memory)
        with T.parallel(prod(grid)) as index:
            *place, panel = map(T.Bind, unravel(index, grid, truncate=True))
            span = Span(columns, width, T.Bind(panel * width), range(0, columns.extent, width))
            step = sum((axis.var * value for axis, value in zip(axes, place_values(lengths), strict=True)), ZERO)
            offset = ((phase * prod(grid) + index) * steps + step) * width + (columns.var - span.start)
            nest = Nest((*axes, columns), packed, offset, weight)
            write_span(nest.substituted({stack.var: place[0], chunk.var: place[1]}), span, target)
