"""Turning constants that only spell out positions back into formulas, from which a kernel can tell what to skip.

Exporters store a causal mask as a table, and the importers fold every short range of numbers into one.
"""

import numpy as np

from tunespace.kit import ops
from tunespace.kit.ops import Array, Value

_NEVER_FOLDED = 257  # a range of this length stays a formula, and so does a slice of it
_EXACT_LIMIT = 2**24


def formula_for(constant: Value) -> Value | None:
    contents = ops.contents_of(constant)
    first = contents.flat[0]
    is_first = contents == first
    formula = ops.constant(first, constant.dtype) if is_first.all() else _ramp(contents, constant.dtype)
    formula = formula or _band(contents, is_first, constant.dtype)
    return None if formula is None else _spread(formula, constant)


def _spread(formula: Value, constant: Value) -> Value:
    """A formula in the shape of the constant. One number is chosen by position, or it would be folded once more."""
    if ops.is_literal(formula):
        axis = next(axis for axis, size in enumerate(constant.shape) if size != 1)
        formula = ops.where(_positions(int(constant.shape[axis]), axis, constant.rank) < 0, formula, formula)
    return ops.broadcast_to(formula, constant.shape)


def _positions(length: int, axis: int, rank: int) -> Value:
    return ops.along(ops.narrow(ops.iota(max(length, _NEVER_FOLDED)), 0, 0, length), axis, rank)


def _ramp(contents: Array, dtype: str) -> Value | None:
    """Whole numbers that rise or fall by a fixed step along each axis."""
    axes = [axis for axis, size in enumerate(contents.shape) if size > 1]
    origin = (0,) * contents.ndim
    corner = np.array([contents[ops.with_size(origin, axis, 1)] for axis in axes] + [contents[origin]], "float64")
    if dtype == "bool" or not (abs(corner) < _EXACT_LIMIT).all() or (corner % 1).any():
        return None
    start, places = int(corner[-1]), np.indices(contents.shape, sparse=True)
    steps = {axis: int(next_one) - start for axis, next_one in zip(axes, corner, strict=False) if next_one != start}
    if (
        not steps
        or not (contents.astype("float64") == sum((places[axis] * steps[axis] for axis in steps), start)).all()
    ):
        return None
    terms = [_scaled(_positions(contents.shape[axis], axis, contents.ndim), step) for axis, step in steps.items()]
    return ops.cast(sum(terms[1:], terms[0] + start if start else terms[0]), dtype)


def _scaled(positions: Value, step: int) -> Value:
    return positions if step == 1 else positions * step


def _band(contents: Array, is_first: Array, dtype: str) -> Value | None:
    """One number between two diagonals of a matrix, and another outside them."""
    rows, columns = (1, 1, *contents.shape)[-2:]
    others = contents[~is_first]
    if rows * columns != contents.size or not (others == others[0]).all():
        return None
    diagonals = np.arange(columns) - np.arange(rows)[:, None]
    choices = (is_first, contents.flat[0], others[0]), (~is_first, others[0], contents.flat[0])
    for is_inside, inside, outside in ((flags.reshape(rows, columns), *numbers) for flags, *numbers in choices):
        lowest, highest = int(diagonals[is_inside].min()), int(diagonals[is_inside].max())
        if np.array_equal(is_inside, (diagonals >= lowest) & (diagonals <= highest)):
            diagonal = _positions(columns, contents.ndim - 1, contents.ndim)
            diagonal = diagonal - _positions(rows, contents.ndim - 2, contents.ndim) if rows > 1 else diagonal
            limits = [diagonal >= lowest] * (lowest > 1 - rows) + [diagonal <= highest] * (highest < columns - 1)
            condition = limits[0] & limits[1] if len(limits) > 1 else limits[0]
            return ops.where(condition, ops.constant(inside, dtype), ops.constant(outside, dtype))
    return None
