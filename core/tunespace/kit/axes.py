"""Index arithmetic over the axes of a computation: running over several as one, and where they lie in memory."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from operator import floordiv, mod

import tvm
import tvm_ffi
from tvm import tirx
from tvm.ir import Expr, Var

from tunespace.kit.ir import analyzer_for, constant, dtype_of, expression_of


@dataclass(frozen=True, eq=False)
class Axis:
    """A variable that runs from 0 to `extent - 1`."""

    var: Var
    extent: int


Axes = tuple[Axis, ...]
"""Axes that one index runs over together, outermost first. With no axis, that index has a single value."""


def size_of(axes: Sequence[Axis]) -> int:
    return prod(axis.extent for axis in axes)


def analyzer_over(axes: Iterable[Axis]) -> tvm.sym.Analyzer:
    """An analyzer that knows the range of each of some axes."""
    extents = {axis.var: expression_of(axis.extent, dtype_of(axis.var)) for axis in axes}
    analyzer = analyzer_for(list(extents.values()))
    for variable, extent in extents.items():
        analyzer.bind(variable, tvm.ir.Range(extent))
    return analyzer


def place_values(extents: Sequence[int]) -> list[int]:
    """How far a row-major index moves for one step along each extent: `[12, 4, 1]` for the extents 2, 3 and 4."""
    return [prod(extents[position + 1 :]) for position in range(len(extents))]


def unravel(index: Expr, extents: Sequence[int], *, wrap: bool = False, truncate: bool = False) -> list[Expr]:
    """Split a row-major index into one position for each extent.

    With `wrap`, an index past the end starts again at the beginning, instead of overflowing the first extent.
    `truncate` uses C's division, which is quicker on a CPU, and is right only if the index is not negative.
    """
    divide, remainder = (tirx.truncdiv, tirx.truncmod) if truncate else (floordiv, mod)
    quotients = [divide(index, step) for step in place_values(extents)]
    return [remainder(value, extents[i]) if i or wrap else value for i, value in enumerate(quotients)]


def coordinates(axes: Sequence[Axis], index: Expr, *, wrap: bool = False, truncate: bool = False) -> dict[Var, Expr]:
    """The value of each axis's variable, where `index` runs over all the axes. The keywords are those of `unravel`."""
    values = unravel(index, [axis.extent for axis in axes], wrap=wrap, truncate=truncate)
    return {axis.var: value for axis, value in zip(axes, values, strict=True)}


@dataclass(frozen=True, eq=False)
class Linear:
    """An index that is a sum of axes times constants, plus `offset`. `linear[axis]` is the constant of an axis."""

    factors: Mapping[Axis, int]
    offset: int

    @staticmethod
    def of(index: Expr, axes: Sequence[Axis]) -> "Linear | None":
        """Read an index, or return None if it is not linear in `axes` alone."""
        terms = [constant(term) for term in tvm.sym.detect_linear_equation(index, [axis.var for axis in axes])]
        if len(terms) != len(axes) + 1 or None in terms:
            return None
        *factors, offset = (term or 0 for term in terms)
        return Linear(dict(zip(axes, factors, strict=True)), offset)

    def __getitem__(self, axis: Axis) -> int:
        return self.factors.get(axis, 0)

    @property
    def bounds(self) -> tuple[int, int]:
        """The lowest and the highest value that the index takes."""
        spans = [factor * (axis.extent - 1) for axis, factor in self.factors.items()]
        return self.offset + sum(min(span, 0) for span in spans), self.offset + sum(max(span, 0) for span in spans)


def with_simple_divisions(value: Expr, axes: Sequence[Axis]) -> Expr:
    """`value` without the integer divisions that the ranges of `axes` make needless."""
    return tvm_ffi.structural_map([value], ((tirx.FloorDiv, tirx.FloorMod), analyzer_over(axes).simplify))[0]


def even_run(axes: Axes, *layouts: Linear) -> Axes:
    """The innermost of `axes` that fold into one: in every layout, one stride steps through all their values."""
    start = max(len(axes) - 1, 0)
    while start and all(layout[axes[start - 1]] == layout[axes[start]] * axes[start].extent for layout in layouts):
        start -= 1
    return axes[start:]
