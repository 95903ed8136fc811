"""A fused contraction as a stack of matrix products, with vectors along the output's last axis."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod

from tvm import tirx
from tvm.ir import Expr, Var

from tunespace.api import Axis, Contraction, Declined, FusedContraction, find_fused_contraction, ir

Strides = Mapping[Axis, int]


@dataclass(frozen=True)
class Staging:
    """A copy of A in the type of the sums, with the zeros around it that a convolution reads."""

    shape: tuple[int, ...]
    before: tuple[int, ...]


@dataclass(frozen=True)
class Problem:
    fused: FusedContraction
    con: Contraction
    dtype: str
    """Of the arithmetic."""
    staging: Staging | None
    a_strides: Strides
    a_offset: int
    b_strides: Strides
    b_offset: int

    @property
    def n(self) -> Axis:
        return self.con.n[-1]

    @property
    def stack(self) -> tuple[Axis, ...]:
        """The axes along which B changes, but for the one that vectors run along."""
        return self.con.batch + self.con.n[:-1]

    @cached_property
    def extents(self) -> tuple[int, int, int, int]:
        """Of the stack, M, N and K."""
        return prod(x.extent for x in self.stack), self.con.extents[1], self.n.extent, self.con.extents[3]

    @cached_property
    def run(self) -> int:
        """How many consecutive steps of K lie evenly spaced in both operands."""
        return min(even_run(self.con.k, self.a_strides), even_run(self.con.k, self.b_strides))

    def k_stride(self, strides: Strides) -> int:
        return strides[self.con.k[-1]]


def find_problem(func: tirx.PrimFunc) -> Problem | Declined:
    if isinstance(fused := find_fused_contraction(func), Declined):
        return fused
    con = fused.contraction
    con = con.along_rows()
    if not ir.is_float(total := ir.dtype_of(fused.total)):
        return Declined(f"sums in {total}; needs floats")
    if not con.k or not con.n:
        return Declined("has no sum, or a single result")
    if con.b.buffer in fused.padded:
        return Declined("its padded operand runs along the output's last axis; needs channels last")
    dtype = "float64" if total == "float64" else "float32"
    linear = [fused.coefficients(x) for x in con.a.indices]
    if isinstance(b := fused.strides(con.b), Declined) or None in linear:
        return Declined("an operand is not indexed linearly")
    shape, before = [], []
    for extent, (factors, offset) in zip(ir.shape_of(con.a.buffer), filter(None, linear), strict=True):
        reach = [factor * (axis.extent - 1) for axis, factor in factors.items()]
        before.append(max(0, -offset - sum(x for x in reach if x < 0)))
        shape.append(before[-1] + max(extent, offset + sum(x for x in reach if x > 0) + 1))
    index = sum((x + pad) * prod(shape[i + 1 :]) for i, (x, pad) in enumerate(zip(con.a.indices, before, strict=True)))
    a = fused.coefficients(index)
    assert a is not None
    in_place = tuple(shape) == ir.shape_of(con.a.buffer) and con.a.dtype == total == dtype
    return Problem(fused, con, dtype, None if in_place else Staging(tuple(shape), tuple(before)), *a, *b)


def even_run(axes: Sequence[Axis], strides: Strides) -> int:
    run = 1
    for axis in reversed(axes):
        if strides[axis] != run * strides[axes[-1]]:
            break
        run *= axis.extent
    return run


def coordinates(axes: Sequence[Axis], index: Expr) -> dict[Var, Expr]:
    """Each axis's value at a position in the sequence that runs over them all."""
    values, inside = {}, 1
    for axis in reversed(axes):
        value = tirx.truncdiv(index, inside)
        values[axis.var] = value if axis is axes[0] else tirx.truncmod(value, axis.extent)
        inside *= axis.extent
    return values


def offset_of(axes: Sequence[Axis], strides: Strides, index: Expr) -> Expr:
    """Axes that lie evenly spaced need no division."""
    if not axes:
        return tirx.const(0, "int32")
    run = even_run(axes, strides)
    outer = [x for i, x in enumerate(axes) if prod(y.extent for y in axes[i:]) > run]
    if not outer:
        return index * strides[axes[-1]]
    return offset_of(outer, strides, tirx.truncdiv(index, run)) + tirx.truncmod(index, run) * strides[axes[-1]]
