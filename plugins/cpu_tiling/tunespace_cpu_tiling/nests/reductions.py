"""Write a nest with a reduction. Either each lane has a result of its own, or the lanes share the terms of one."""

from dataclasses import dataclass, replace
from itertools import product

import tvm.tirx.script.builder as T
from tvm import tirx
from tvm.ir import Expr, Var

from tunespace.kit import Axis, ir, largest, size_of, smallest
from tunespace_cpu_tiling.building import Index, in_steps, on_stack, overlapping_steps
from tunespace_cpu_tiling.nests.conditions import pieces
from tunespace_cpu_tiling.nests.elementwise import loops_over, write_elementwise
from tunespace_cpu_tiling.nests.nest import ZERO, Fold, Nest, Slide
from tunespace_cpu_tiling.nests.vectors import lane_axis, store_vector, width_for

_MOST_STREAMS = 16  # rows that the prefetchers follow side by side
_MOST_UNROLLED_TAPS = 11


@dataclass(frozen=True)
class _Totals:
    """Running totals. Those of narrow floats are kept in float32."""

    buffer: Var
    fold: Fold

    @staticmethod
    def of(nest: Nest, count: int, width: int, *, in_registers: bool = True) -> "_Totals":
        fold, dtype = nest.fold, ir.dtype_of(nest.buffer)
        assert fold is not None
        dtype = "float32" if ir.is_float(dtype) and ir.bytes_of(dtype) < 4 else dtype
        buffer = on_stack(count, dtype) if in_registers else T.alloc_buffer((largest(count),), dtype)

        def start(first: Index, length: int) -> None:
            with T.vectorized(length) as lane:
                T.buffer_store(buffer, fold.start.astype(dtype), [first + lane])

        if in_registers:
            for first in range(0, count, width):
                start(first, width)
        else:
            in_steps(count, width, start)
        return _Totals(buffer, fold)

    def add(self, slot: Index, term: Expr, axis: Axis, start: Index, width: int) -> None:
        """Fold the term at `width` positions from `start` into as many totals from `slot`."""
        at = axis.var - start + slot
        total = self.fold.combine(tirx.BufferLoad(self.buffer, [at]), term.astype(ir.dtype_of(self.buffer)))
        store_vector(self.buffer, at, total, axis, start, width)

    def result(self, slot: Index, nest: Nest) -> Expr:
        return tirx.BufferLoad(self.buffer, [slot]).astype(ir.dtype_of(nest.buffer))


def write_reduction(nest: Nest, lanes: int, vectors: int) -> None:
    """`vectors` is how many vectors of totals are in flight, to hide the time that one step takes."""
    axis = lane_axis(nest, lanes)
    if axis in nest.terms:
        _lanes_along_terms(nest, axis, lanes, vectors)
        return
    slides = [slide for slide in nest.slides if slide.output is not axis and slide.tap.extent <= _MOST_UNROLLED_TAPS]
    slide = min(slides, key=lambda slide: largest(abs(nest.strides[slide.output][0] or 0)), default=None)
    with loops_over(nest, [each for each in nest.axes if each not in (axis, slide and slide.output)]) as inner:
        for piece, along in pieces(inner, axis):
            if slide is not None:
                _rows_in_registers(piece, along, slide, lanes, vectors)
            elif (
                nest.slides or largest(size_of(nest.terms)) <= _MOST_STREAMS or largest(along.extent) <= lanes * vectors
            ):
                _row_in_registers(piece, along, lanes, vectors)
            else:
                _row_in_memory(piece, along, lanes)


def _lanes_along_terms(nest: Nest, axis: Axis, lanes: int, vectors: int) -> None:
    width = width_for(axis.extent, lanes)
    count = width_for(axis.extent // width, width_for(vectors, vectors)) * width
    with loops_over(nest, list(nest.axes)) as result:
        totals = _Totals.of(nest, count, width)
        with loops_over(result, [each for each in nest.terms if each is not axis]) as row:
            for piece, along in pieces(row, axis):

                def add(start: Index, length: int, term: Expr = piece.value, along: Axis = along) -> None:
                    for slot in range(0, length, width):
                        totals.add(slot, term, along, start + slot, min(width, length - slot))

                in_steps(along.extent, count, add)
        while count := count // 2:
            upper = tirx.BufferLoad(totals.buffer, [axis.var + count])
            for slot in range(0, count, width):
                totals.add(slot, upper, axis, slot, min(width, count))
        T.buffer_store(result.buffer, totals.result(0, nest), [result.offset])


def _row_in_registers(nest: Nest, axis: Axis, lanes: int, vectors: int) -> None:
    """Some neighbouring vectors of results stay in registers while all their terms go by."""
    width = width_for(axis.extent, lanes)
    length = min(smallest(axis.extent), vectors * width)
    starts = [min(start, length - width) for start in range(0, length, width)]
    with overlapping_steps(axis.extent, length) as first:
        totals = _Totals.of(nest, len(starts) * width, width)
        with loops_over(nest, list(nest.terms)) as step:
            for number, start in enumerate(starts):
                totals.add(number * width, step.value, axis, first + start, width)
        for number, start in enumerate(starts):
            result = totals.result(axis.var - (first + start) + number * width, nest)
            store_vector(nest.buffer, nest.offset, result, axis, first + start, width)


def _rows_in_registers(nest: Nest, axis: Axis, slide: Slide, lanes: int, vectors: int) -> None:
    """One vector of results from each of several rows, whose windows overlap and so share their loads."""
    width, extent = width_for(axis.extent, lanes), slide.output.extent
    rows = -(-smallest(extent) // -(-smallest(extent) // vectors))
    steps = product(range(rows), range(slide.tap.extent))
    # In the order of the image's rows, a vector that is loaded is soon done with.
    in_order = sorted(steps, key=lambda step: step[0] * slide.stride + step[1] * slide.dilation)
    with overlapping_steps(extent, rows) as top, overlapping_steps(axis.extent, width) as start:
        totals = _Totals.of(nest, rows * width, width)
        with loops_over(nest, [term for term in nest.terms if term is not slide.tap]) as step:
            for row, tap in in_order:
                (term,) = ir.substitute([step.value], {slide.output.var: top + row, slide.tap.var: ZERO + tap})
                totals.add(row * width, term, axis, start, width)
        for row in range(rows):
            (offset,) = ir.substitute([nest.offset], {slide.output.var: top + row})
            store_vector(nest.buffer, offset, totals.result(axis.var - start + row * width, nest), axis, start, width)


def _row_in_memory(nest: Nest, axis: Axis, lanes: int) -> None:
    """Add whole rows of terms to a row of totals, so that memory is read in order."""
    totals = _Totals.of(nest, axis.extent, lanes, in_registers=False)
    with loops_over(nest, list(nest.terms)) as step:
        in_steps(axis.extent, lanes, lambda start, length: totals.add(start, step.value, axis, start, length))
    write_elementwise(replace(nest, value=totals.result(axis.var, nest), terms=(), fold=None, slides=()), lanes)
