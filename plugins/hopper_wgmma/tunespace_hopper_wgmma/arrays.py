"""An operand or the output as an array in memory that the product's axes index linearly."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

from tvm.ir import Expr, Var

from tunespace.kit import Axes, Axis, Linear, View, ir, largest, place_values, size_of, smallest

VECTOR_BYTES = 16
"""TMA needs an array's start, and every stride but the innermost, to be a multiple of this."""

ZERO = Linear({}, 0)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def new_axis(extent: int) -> Axis:
    return Axis(Var("axis", "int32"), extent)


def along(axis: Axis, factor: int = 1, offset: int = 0) -> Linear:
    return Linear({axis: factor}, offset)


def weighted_sum(terms: Iterable[tuple[Linear, int]], offset: int = 0) -> Linear:
    """The sum of each index times its weight, without the axes that cancel."""
    factors: dict[Axis, int] = {}
    for index, weight in terms:
        offset += index.offset * weight
        for axis, factor in index.factors.items():
            factors[axis] = factors.get(axis, 0) + factor * weight
    return Linear({axis: factor for axis, factor in factors.items() if factor}, offset)


def expression_of(index: Linear) -> Expr:
    terms = (axis.var.astype("int32") * factor for axis, factor in index.factors.items())
    return sum(terms, ir.expression_of(index.offset))


@dataclass(frozen=True, eq=False)
class Dimension:
    index: Linear
    extent: int
    stride: int
    """In elements. A dimension with a stride of 0 only states a condition."""
    is_guarded: bool = False
    """If true, the index can leave the extent, and the element is then zero."""


@dataclass(frozen=True, eq=False)
class Array:
    source: Var | Packing
    """A parameter of the function, or a workspace that a first launch fills."""
    dtype: str
    dimensions: tuple[Dimension, ...]

    @staticmethod
    def of(view: View) -> Array | None:
        """The array behind a view, or None if it is not indexed linearly. Indices still count a dilation's zeros."""
        buffer = view.dilation.source if view.dilation else view.buffer
        shape = ir.shape_of(buffer)
        if not view.linear_indices:
            if view.layout is None or view.is_padded or view.dilation:
                return None
            return Array(buffer, view.dtype, (Dimension(weighted_sum([(view.layout, 1)]), prod(shape), 1),))
        dimensions = (
            Dimension(weighted_sum([(index, 1)]), extent, stride, view.is_padded and leaves(index, extent))
            for index, extent, stride in zip(view.linear_indices, shape, place_values(shape), strict=True)
        )
        return Array(buffer, view.dtype, tuple(dimensions))

    @cached_property
    def element_bytes(self) -> int:
        return ir.bytes_of(self.dtype)

    @property
    def lanes(self) -> int:
        """The elements in one vector."""
        return VECTOR_BYTES // self.element_bytes

    @cached_property
    def layout(self) -> Linear:
        """The offset of an element from the start of the source."""
        return weighted_sum((dimension.index, dimension.stride) for dimension in self.dimensions)

    @property
    def guards(self) -> list[Dimension]:
        return [dimension for dimension in self.dimensions if dimension.is_guarded]

    def dimension_of(self, axis: Axis) -> Dimension:
        return next(dimension for dimension in self.dimensions if dimension.index[axis])

    def is_guarded_along(self, axis: Axis) -> bool:
        return any(guard.index[axis] for guard in self.guards)

    def folds(self, outer: Axis, inner: Axis) -> bool:
        """Whether one stride steps through both axes."""
        is_even = self.layout[outer] == self.layout[inner] * inner.extent
        return is_even and not self.is_guarded_along(outer) and not self.is_guarded_along(inner)

    def substituted(self, values: Mapping[Axis, Linear]) -> Array:
        def rewritten(index: Linear) -> Linear:
            terms = ((values.get(axis, along(axis)), factor) for axis, factor in index.factors.items())
            return weighted_sum(terms, index.offset)

        return replace(self, dimensions=tuple(replace(each, index=rewritten(each.index)) for each in self.dimensions))

    def only_where(self, index: Linear, extent: int) -> Array:
        """The same array, but zero wherever `index` is outside `extent`."""
        guard = (Dimension(index, extent, 0, is_guarded=True),) if leaves(index, extent) else ()
        return replace(self, dimensions=self.dimensions + guard)


def leaves(index: Linear, extent: int) -> bool:
    return smallest(index.bounds[0]) < 0 or largest(index.bounds[1] - extent) >= 0


@dataclass(frozen=True, eq=False)
class Packing:
    """A workspace that holds `original` as a matrix, each of whose rows is padded with zeros to whole vectors."""

    original: Array
    rows: Axes
    columns: Axes

    @property
    def pitch(self) -> int:
        """The elements from one row to the next."""
        return ceil_div(size_of(self.columns), self.original.lanes) * self.original.lanes

    @property
    def size(self) -> int:
        return size_of(self.rows) * self.pitch

    @property
    def strides(self) -> dict[Axis, int]:
        rows, columns = (place_values([axis.extent for axis in axes]) for axes in (self.rows, self.columns))
        return dict(zip(self.rows + self.columns, [step * self.pitch for step in rows] + columns, strict=True))
