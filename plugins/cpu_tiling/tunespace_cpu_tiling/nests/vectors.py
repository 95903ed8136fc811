"""Which axis of a nest the lanes run along, and the statement that computes one vector."""

from collections.abc import Mapping
from typing import TypeGuard

import tvm.tirx.script.builder as T
from tvm import tirx
from tvm.ir import Expr, TensorLoad, Var
from tvm_ffi import structural_map

from tunespace.api import Target
from tunespace.kit import Axis, RunTimeSize, ir, largest, smallest
from tunespace_cpu_tiling.building import Index, load_vector, on_stack
from tunespace_cpu_tiling.nests.conditions import has_branches, in_each_case, with_selects
from tunespace_cpu_tiling.nests.gathers import can_gather, gather
from tunespace_cpu_tiling.nests.nest import Nest, distinct_loads, key_of, stride_of
from tunespace_cpu_tiling.registers import lanes_of

NEAR_STRIDE = 4
"""Elements that lie at most this far apart are loaded as whole vectors, and then picked out."""

SHUFFLED_TYPES = ("float32", "float64", "float16", "int8", "uint8", "int16", "int32", "uint32", "int64")
"""The types that TVM leaves as they are. It rewrites the others, and not inside a shuffle."""

_ARITHMETIC_COST = 2  # of one vector, where a contiguous load costs 1


def is_near(stride: int | None) -> TypeGuard[int]:
    """Whether a stride is a fixed number that is within `NEAR_STRIDE`."""
    return stride is not None and not isinstance(stride, RunTimeSize) and abs(stride) <= NEAR_STRIDE


def lanes_for(nest: Nest, target: Target) -> int:
    floats = filter(ir.is_float, ir.types_in([nest.value]))
    return min(lanes_of(dtype, target) for dtype in (ir.dtype_of(nest.buffer), *floats))


def width_for(extent: int, lanes: int) -> int:
    """The widest vector that fits an extent, and has a power of two of lanes."""
    return min(lanes, 1 << max(1, smallest(extent)).bit_length() - 1)


def lane_axis(nest: Nest, lanes: int) -> Axis:
    """The axis along which vectors cost least for each element."""

    def cost(axis: Axis) -> float:
        width, (in_store, *in_loads) = width_for(axis.extent, lanes), nest.strides[axis]
        loads, extent = sum(max(abs(step), 1) if is_near(step) else width for step in in_loads), largest(axis.extent)
        if axis in nest.terms:
            store = 2 * width.bit_length() * width / extent  # the lanes have to be folded
        else:
            store = 1 if in_store == 1 or nest.terms else 2 * width
        return (_ARITHMETIC_COST + loads + store) * -(-extent // width) / extent

    return min(nest.axes + nest.terms, key=cost)


def store_vector(buffer: Var, offset: Expr, value: Expr, axis: Axis, start: Index, width: int) -> None:
    """Write `buffer[offset] = value` for `width` positions along `axis`, from `start` on."""

    def write(value: Expr) -> None:
        selected, lane = with_selects(value, axis), Var("lane", "int32")
        # TVM's simplifier takes a selection's condition for granted in its sides, and would drop their loads' clamps.
        # So those loads have to be made beforehand.
        clamped = {key_of(load) for load in ir.loads([selected])} - {key_of(load) for load in ir.loads([value])}
        loads = distinct_loads(selected)
        can_fetch = all(ir.dtype_of(load) in SHUFFLED_TYPES for load in loads if key_of(load) in clamped)
        if width > 1 and can_fetch and not has_branches(selected):
            fetched = {load: _fetched(load, axis, start, width, lane, key_of(load) in clamped) for load in loads}
            value = with_loads(selected, fetched)
        with T.vectorized(width) as index:
            stored, at = ir.substitute([value, offset], {axis.var: start + index, lane: index})
            T.buffer_store(buffer, stored, [at])

    in_each_case(value, [axis], write)


def with_loads(value: Expr, instead: Mapping[TensorLoad, Expr]) -> Expr:
    """`value` with other expressions in the place of some loads, and of all that equal them."""
    by_key = {key_of(load): other for load, other in instead.items() if other is not load}
    return (
        structural_map([value], (TensorLoad, lambda load: by_key.get(key_of(load), load)), order="pre")[0]
        if by_key
        else value
    )


def _fetched(load: TensorLoad, axis: Axis, start: Index, width: int, lane: Var, is_needed_first: bool) -> Expr:
    """What stands for a load in a vector's statement. Lanes that TVM would load one by one are fetched beforehand."""
    stride, dtype = stride_of(load.indices[0], axis), ir.dtype_of(load)

    def on_the_stack(value: Expr) -> Var:
        lanes = on_stack(width, ir.dtype_of(value))
        with T.vectorized(width) as index:
            T.buffer_store(lanes, ir.substitute([value], {axis.var: start + index})[0], [index])
        return lanes

    if stride is None and can_gather(load.source, width):
        gather(lanes := on_stack(width, dtype), load.source, load_vector(on_the_stack(load.indices[0]), 0, width))
    elif is_near(stride) and stride not in (0, 1) and dtype in SHUFFLED_TYPES:
        lanes = _picked(load, axis, start, width, stride)
    elif is_needed_first:
        lanes = on_the_stack(load)
    else:
        return load
    return tirx.BufferLoad(lanes, [lane])


def _picked(load: TensorLoad, axis: Axis, start: Index, width: int, stride: int) -> Var:
    """A buffer with the lanes of a load that has a small stride. They are shuffled out of whole vectors."""
    places = [position * stride - min(0, (width - 1) * stride) for position in range(width)]
    lowest = ir.substitute([load.indices[0] - places[0]], {axis.var: tirx.const(0, "int32") + start})[0]
    # The last vector moves back, so that nothing past the last lane's element is read.
    starts = [min(first, max(places) + 1 - width) for first in range(0, max(places) + 1, width)]
    picks = [place // width * width + place - starts[place // width] for place in places]
    vectors, lanes = (
        [load_vector(load.source, lowest + first, width) for first in starts],
        on_stack(width, ir.dtype_of(load)),
    )
    T.buffer_store(lanes, tirx.Shuffle(vectors, picks), [tirx.Ramp(0, 1, width)])
    return lanes
