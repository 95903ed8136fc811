"""Seeded inputs on which a wrong kernel shows itself, and a right one has a defined answer."""

from functools import lru_cache
from math import prod, sqrt
from typing import Any, Literal

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from tvm import tirx

from tunespace.kit import ir
from tunespace.kit.ops import numpy_dtype
from tunespace.measure.packed import ranges_of_bits
from tunespace.measure.positions import position_ranges
from tunespace.workloads.workload import Parameter, Workload

Style = Literal["normal", "positive", "sparse"]
"""The kinds of input: normally distributed, positive for functions such as `log`, or small whole numbers and zeros."""

Value = NDArray[Any] | int | float

_PERIOD = 1_048_573  # a prime: a large input repeats after it, and no wrong offset is likely to be its multiple

# Sparse inputs are zeros and draws from -2, -1, 1 and 2. The variance of a sum of their products is held to a share
# of the largest whole number that the narrowest type holds exactly, which leaves room to square the sum.
_EXACT_SHARE, _FINEST_SPACING = 0.25, 2**-16
_PRODUCT_VARIANCE = 6.25  # of the product of two draws
_DENSEST = 0.9

_FEWEST_SHARED = 1 << 16  # elements of an input that takes its floats from draws that all workloads share

_SHORT_BY = 16  # a single length falls short of its axis by one part in this many


def spacing(dtype: str) -> float:
    """The gap between 1 and the next float."""
    return float(ml_dtypes.finfo(numpy_dtype(dtype)).eps)


def coarsest_spacing(workload: Workload) -> float:
    """The spacing of the narrowest float that the workload computes in, or 0 if it computes in none."""
    results = ir.find_all(workload.func, tirx.Add, tirx.Sub, tirx.Mul, tirx.Div, tirx.Cast)
    stored = (store.value for store in ir.find_all(workload.func, tirx.BufferStore))
    results += [value for value in stored if ir.find_all(value, tirx.Add)]
    return max((spacing(dtype) for dtype in set(map(ir.dtype_of, results)) if ir.is_float(dtype)), default=0.0)


def longest_float_sum(workload: Workload) -> int:
    """The number of terms in the workload's longest sum of floats, or 0 if it has none."""
    lengths = [0]
    for block in ir.blocks_of(workload.func):
        is_sum = isinstance(block.body, tirx.BufferStore) and isinstance(block.body.value, tirx.Add)
        if is_sum and ir.is_float(ir.dtype_of(block.body.buffer)) and (axes := ir.reduced_axes(block)):
            lengths.append(prod(ir.constant(axis.dom.extent) or 1 for axis in axes))
    return max(lengths)


def make_inputs(workload: Workload, style: Style) -> list[Value]:
    """A value for every parameter. Outputs start as `poison`, so that an unwritten element shows."""
    pairs = zip(workload.parameters, input_patterns(workload, style), strict=True)
    return [np.resize(value, each.shape or ()) if isinstance(value, np.ndarray) else value for each, value in pairs]


def input_patterns(workload: Workload, style: Style) -> list[Value]:
    """What `make_inputs` gives, with each tensor as a flat array that is repeated to fill it."""
    rng, bounds = np.random.default_rng(0), _index_bounds(workload)
    ranges, meanings = position_ranges(workload.func), ranges_of_bits(workload.func)
    # Dense enough to use every term somewhere, and sparse enough that sums stay exact in the narrowest type.
    variance = _EXACT_SHARE / max(coarsest_spacing(workload), _FINEST_SPACING)
    density = min(_DENSEST, sqrt(variance / (_PRODUCT_VARIANCE * max(1, longest_float_sum(workload)))))
    values: list[Value] = []
    for parameter, var in zip(workload.parameters, workload.func.params, strict=True):
        if parameter.name in (given := workload.expected.inputs or {}):
            value = given[parameter.name].astype(numpy_dtype(parameter.dtype))
            values.append(value.item() if parameter.shape is None else value.reshape(-1))
            continue
        count = min(parameter.elements, _PERIOD)
        if not parameter.is_read:
            values.append(np.full(count, poison(parameter.dtype, style), numpy_dtype(parameter.dtype)))
            continue
        if ir.is_float(parameter.dtype) and var not in bounds and count >= _FEWEST_SHARED:
            pool = _shared_floats(len(values), parameter.dtype, count, style, density)
        elif ir.is_float(parameter.dtype) and var not in bounds:
            pool = _floats(rng, count, style, density if parameter.elements > 1 else 1.0)
        elif var in meanings and parameter.shape is not None:
            pool = rng.integers(meanings[var].start, meanings[var].stop, count, parameter.dtype)
        elif var in ranges:
            stop = min(ranges[var].stop, bounds.get(var, 2**31), np.iinfo(parameter.dtype).max + 1)
            pool = _across(rng, count, range(min(ranges[var].start, stop - 1), stop), style)
        else:
            pool = _integers(rng, count, parameter, bounds.get(var), style)
        pool = pool.astype(numpy_dtype(parameter.dtype), copy=False)
        values.append(pool[0].item() if parameter.shape is None else pool)
    return values


def _floats(rng: np.random.Generator, count: int, style: Style, density: float) -> NDArray[Any]:
    if style == "sparse":
        return rng.choice(np.array([-2, -1, 1, 2], np.float32), count) * (rng.random(count, np.float32) < density)
    return rng.standard_normal(count, np.float32) if style == "normal" else 0.1 + 0.8 * rng.random(count, np.float32)


def _shared_floats(position: int, dtype: str, count: int, style: Style, density: float) -> NDArray[Any]:
    """The floats of a large input. Drawing them anew for each of a model's tasks would keep the device waiting."""
    floats = _drawn_once(position, dtype, style)[:count]
    if style != "sparse":
        return floats
    return np.where(_chances(position)[:count] < density, floats, np.zeros((), floats.dtype))


@lru_cache(maxsize=16)
def _drawn_once(position: int, dtype: str, style: Style) -> NDArray[Any]:
    return _floats(np.random.default_rng([position, 1]), _PERIOD, style, 1.0).astype(numpy_dtype(dtype))


@lru_cache(maxsize=8)
def _chances(position: int) -> NDArray[np.float32]:
    return np.random.default_rng([position, 2]).random(_PERIOD, np.float32)


def _integers(
    rng: np.random.Generator, count: int, parameter: Parameter, bound: int | None, style: Style
) -> NDArray[Any]:
    if bound is not None or parameter.dtype == "bool":
        return rng.integers(0, bound or 2, count)
    if ir.bytes_of(parameter.dtype) == 1 and style != "positive":  # the full range, where saturation shows
        limits = np.iinfo(parameter.dtype)
        return rng.integers(limits.min, limits.max + 1, count)
    signed = parameter.dtype.startswith("int") and style != "positive" and parameter.shape is not None
    return rng.integers(1, 100, count) * (rng.choice([-1, 1], count) if signed else 1)  # never 0: it may divide


def _across(rng: np.random.Generator, count: int, values: range, style: Style) -> NDArray[Any]:
    """Draws from all over `values`, with the largest among them. They differ, as far as there are enough values."""
    if count == 1:
        # The normal inputs are timed, so the value is large. If it were always the largest, a kernel could ignore it.
        shortfall = min(len(values) // _SHORT_BY + 1, len(values) - 1) if style == "normal" else 0
        return np.array([values[-1] - shortfall])
    if count >= len(values):
        return rng.permutation(np.resize(np.array(values), count))
    edges = values.start + np.arange(count + 1) * len(values) // count
    draws = rng.integers(edges[:-1], edges[1:])  # one from each of `count` equal stretches
    draws[-1] = values[-1]
    return rng.permutation(draws)


def poison(dtype: str, style: Style) -> float:
    """What an output holds before a kernel runs, and still holds where the function does not write.

    It depends on the style, so that a kernel that writes there shows itself even if it writes one of the two values.
    """
    is_second = style == "positive"
    if ir.is_float(dtype):
        return -float(ml_dtypes.finfo(numpy_dtype(dtype)).max) if is_second else np.nan
    return not is_second if dtype == "bool" else int(np.iinfo(dtype).max) - (11 if is_second else 6)


def _index_bounds(workload: Workload) -> dict[Any, int]:
    """For each parameter whose values index another tensor, the extent that they must stay below."""
    accesses = [(load.source, load.indices) for load in ir.loads(workload.func)]
    accesses += [(store.buffer, store.indices) for store in ir.find_all(workload.func, tirx.BufferStore)]
    bounds: dict[Any, int] = {}
    for buffer, indices in accesses:
        for extent, index in zip(buffer.shape, indices, strict=True):
            for source in (*(load.source for load in ir.loads(index)), *ir.variables(index)):
                bounds[source] = min(bounds.get(source, 2**31), ir.constant(extent) or 1)
    for store in reversed(ir.find_all(workload.func, tirx.BufferStore)):  # an index may be computed in a block before
        sources = {load.source for load in ir.loads(store.value) if not load.source.same_as(store.buffer)}
        for source in sources if store.buffer in bounds else ():
            bounds[source] = min(bounds.get(source, 2**31), max(1, bounds[store.buffer] // len(sources)))
    return bounds
