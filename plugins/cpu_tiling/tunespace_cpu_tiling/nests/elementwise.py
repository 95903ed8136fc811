"""Write a nest without a reduction. Loads that run across the output's rows are transposed in registers."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import tvm.tirx.script.builder as T
from tvm import tirx
from tvm.ir import Expr, TensorLoad

from tunespace.kit import Axis, ir, largest, smallest
from tunespace_cpu_tiling.building import in_steps, load_vector, on_stack, overlapping_steps, transposed
from tunespace_cpu_tiling.nests.conditions import has_branches, in_each_case, pieces
from tunespace_cpu_tiling.nests.nest import Nest, distinct_loads, stride_of
from tunespace_cpu_tiling.nests.vectors import (
    NEAR_STRIDE,
    SHUFFLED_TYPES,
    lane_axis,
    store_vector,
    width_for,
    with_loads,
)

_SMALLEST_SQUARE = 4
_MOST_SQUARES = 4  # each takes some hundred instructions


@contextmanager
def loops_over(nest: Nest, axes: list[Axis]) -> Iterator[Nest]:
    """Open a loop for each of some axes, the farthest-reaching outermost. It gives the nest of the other axes."""

    def reach(axis: Axis) -> int:
        return sum(largest(abs(stride or 0)) for stride in nest.strides[axis])

    with ExitStack() as loops:
        at = {axis.var: loops.enter_context(T.serial(axis.extent)) for axis in sorted(axes, key=reach, reverse=True)}
        kept, terms = (tuple(axis for axis in some if axis not in axes) for some in (nest.axes, nest.terms))
        yield replace(nest.substituted(at), axes=kept, terms=terms)


def write_elementwise(nest: Nest, lanes: int) -> None:
    along = min(nest.axes, key=lambda axis: largest(abs(nest.strides[axis][0] or 0)))
    others = [axis for axis in nest.axes if axis is not along]
    across = next((axis for axis in others if _crossing_loads(nest.value, along, axis)), None)
    if across is None:
        along = lane_axis(nest, lanes)
    with loops_over(nest, [axis for axis in nest.axes if axis not in (along, across)]) as inner:
        for piece, row in pieces(inner, along):
            for part, column in pieces(piece, across) if across else [(piece, None)]:
                _write_piece(part, row, column, lanes)


def _write_piece(nest: Nest, along: Axis, across: Axis | None, lanes: int) -> None:
    def write(value: Expr) -> None:
        if across is not None and not has_branches(value) and (loads := _crossing_loads(value, along, across)):
            _write_squares(replace(nest, value=value), along, across, loads, lanes)
            return
        with loops_over(replace(nest, value=value), [across] if across else []) as row:
            width = width_for(along.extent, lanes)

            def one_vector(start: Expr, length: int) -> None:
                store_vector(row.buffer, row.offset, row.value, along, start - (width - length), width)

            in_steps(along.extent, width, one_vector)

    in_each_case(nest.value, nest.axes, write)


def _crossing_loads(value: Expr, along: Axis, across: Axis) -> list[TensorLoad]:
    """The loads that are contiguous along `across`, and far apart along the output's rows."""
    if min(smallest(along.extent), smallest(across.extent)) < _SMALLEST_SQUARE:
        return []
    loads = [load for load in distinct_loads(value) if stride_of(load.indices[0], across) == 1]
    loads = [load for load in loads if largest(abs(stride_of(load.indices[0], along) or 0)) >= NEAR_STRIDE]
    return [load for load in loads if ir.dtype_of(load) in SHUFFLED_TYPES][:_MOST_SQUARES]


def _write_squares(nest: Nest, along: Axis, across: Axis, loads: list[TensorLoad], lanes: int) -> None:
    side = width_for(along.extent, width_for(across.extent, min(lanes, 16)))
    with overlapping_steps(across.extent, side) as top, overlapping_steps(along.extent, side) as left:
        squares = {}
        for load in loads:
            square = on_stack(side * side, ir.dtype_of(load))
            starts = [ir.substitute(load.indices, {along.var: left + i, across.var: top})[0] for i in range(side)]
            for i, row in enumerate(transposed([T.Bind(load_vector(load.source, start, side)) for start in starts])):
                T.buffer_store(square, row, [tirx.Ramp(i * side, 1, side)])
            squares[load] = tirx.BufferLoad(square, [(across.var - top) * side + (along.var - left)])
        with T.serial(side) as i:
            row = replace(nest, value=with_loads(nest.value, squares)).substituted({across.var: top + i})
            store_vector(row.buffer, row.offset, row.value, along, left, side)
