"""A GEMM problem as a stack of matrix products, with vectors along the output's last axis."""

from dataclasses import dataclass
from functools import cached_property
from operator import mul

from tvm import tirx
from tvm.ir import Expr

from tunespace import kit
from tunespace.api import Declined
from tunespace.kit import Axes, Axis, GemmProblem, Linear, View, ir


@dataclass(frozen=True)
class StackedProblem:
    gemm: GemmProblem
    dtype: str
    """The type that the kernel multiplies and sums in."""
    a_layout: Linear
    """Where the kernel finds A's elements: in the tensor, or in the copy that `stage_a` makes."""
    b_layout: Linear
    borders: tuple[tuple[int, int], ...]
    """The zeros that a convolution reads before and after each dimension of A."""

    @property
    def n(self) -> Axis:
        """The axis that vectors run along."""
        return self.gemm.n[-1]

    @property
    def stack(self) -> Axes:
        """The other axes along which B changes. Each of their values is one product of the stack."""
        return self.gemm.batch + self.gemm.n[:-1]

    @cached_property
    def extents(self) -> tuple[int, int, int, int]:
        """The sizes of the stack, M, N and K."""
        return kit.size_of(self.stack), kit.size_of(self.gemm.m), self.n.extent, kit.size_of(self.gemm.k)

    @cached_property
    def run(self) -> int:
        """How many consecutive steps of K lie evenly spaced in both operands."""
        return kit.size_of(kit.even_run(self.gemm.k, self.a_layout, self.b_layout))

    @property
    def k_strides(self) -> tuple[int, int]:
        """How far apart consecutive steps of K lie in A and in B."""
        return self.a_layout[self.gemm.k[-1]], self.b_layout[self.gemm.k[-1]]

    def is_ready(self, operand: View) -> bool:
        """Whether an operand's elements can be multiplied just as they are stored."""
        return operand.prologue is None and operand.dtype == self.dtype

    def start_of(self, layout: Linear, stack: Expr) -> Expr:
        """The offset at which one product of the stack starts in an operand."""
        return layout.offset + offset_of(self.stack, layout, stack)

    def store(self, total: Expr, stack: Expr, row: Expr, column: Expr) -> None:
        """In TVM's IR builder: finish and store one result."""
        at = kit.coordinates(self.stack, stack, truncate=True) | kit.coordinates(self.gemm.m, row, truncate=True)
        self.gemm.store(at | {self.n.var: column}, total)


def find_stacked(func: tirx.PrimFunc) -> StackedProblem | Declined:
    if isinstance(gemm := kit.find_gemm(func, padding=True, prologues=True), Declined):
        return gemm
    a, b = gemm.a, gemm.b
    if not ir.is_float(gemm.sum_type):
        return Declined(f"sums in {gemm.sum_type}; needs floats")
    if not gemm.k or not gemm.n:
        return Declined("has no sum, or a single result")
    if b.is_padded:
        return Declined("its padded operand runs along the output's last axis; needs channels last")
    if a.is_padded and a.prologue is not None:
        return Declined("it computes on its padded operand before multiplying")
    if b.layout is None or not a.linear_indices:
        return Declined("an operand is not indexed linearly")
    sizes, bounds = ir.shape_of(a.buffer), [index.bounds for index in a.linear_indices]
    borders = tuple((max(0, -low), max(0, high + 1 - size)) for size, (low, high) in zip(sizes, bounds, strict=True))
    if a.prologue is None:  # the copy, if there is one, is the tensor with its borders
        shape = [size + sum(border) for size, border in zip(sizes, borders, strict=True)]
        indices = [index + before for index, (before, _) in zip(a.indices, borders, strict=True)]
    else:  # the copy is the matrix of the prologue's values
        axes = gemm.batch + gemm.m + gemm.k
        shape, indices = [axis.extent for axis in axes], [axis.var for axis in axes]
    a_layout = Linear.of(sum(map(mul, indices, kit.place_values(shape))), gemm.axes)
    assert a_layout is not None
    return StackedProblem(gemm, "float64" if gemm.sum_type == "float64" else "float32", a_layout, b.layout, borders)


def offset_of(axes: Axes, layout: Linear, index: Expr) -> Expr:
    """The offset for an index that runs over `axes`. Axes that fold into one need no division."""
    if not axes:
        return tirx.const(0, "int32")
    run = kit.even_run(axes, layout)
    outer, length, stride = axes[: -len(run)], kit.size_of(run), layout[axes[-1]]
    if not outer:
        return index * stride
    return offset_of(outer, layout, tirx.truncdiv(index, length)) + tirx.truncmod(index, length) * stride
