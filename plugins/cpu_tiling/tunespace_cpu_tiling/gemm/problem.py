"""A GEMM problem as a stack of matrix products, with vectors along the output's last axis."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from math import ceil
from operator import mul

from tvm import tirx
from tvm.ir import Expr, Var

from tunespace import kit
from tunespace.api import Declined
from tunespace.kit import Axes, Axis, GemmProblem, Linear, View, ir
from tunespace_cpu_tiling.building import overhangs_of
from tunespace_cpu_tiling.gemm.words import Words


@dataclass(frozen=True)
class StackedProblem:
    gemm: GemmProblem
    dtype: str
    """The type that the kernel sums in, and multiplies floats in."""
    words: Words | None
    """How 8-bit integers are multiplied. It is None for floats."""
    k: Axes
    """The axes of K, in steps. A step is one float, or one word of 8-bit integers along the last axis."""
    gathers_a: bool
    """Whether the copy of A is a matrix of M by K values. Otherwise it is the tensor with its borders."""
    a_layout: Linear
    """Where the kernel finds A's elements: in the tensor, or in the copy that `stage_a` makes."""
    b_layout: Linear
    borders: tuple[tuple[int, int], ...]
    """The zeros that a convolution reads before and after each dimension of A."""
    has_constant_b: bool
    """Whether the kernel may take B prepared."""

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
        """The sizes of the stack, M and N, and the steps of K."""
        return kit.size_of(self.stack), kit.size_of(self.gemm.m), self.n.extent, kit.size_of(self.k)

    @cached_property
    def run(self) -> int:
        """How many consecutive steps of K lie evenly spaced in both operands."""
        return kit.size_of(kit.even_run(self.k, self.a_layout, self.b_layout))

    @property
    def k_strides(self) -> tuple[int, int]:
        """How far apart consecutive steps of K lie in A and in B."""
        return self.a_layout[self.k[-1]], self.b_layout[self.k[-1]]

    @property
    def per_step(self) -> int:
        """The values in one step of K."""
        return self.words.size if self.words else 1

    @property
    def is_ragged(self) -> bool:
        """Whether the last axis of K ends inside a word. Zeros in B fill that word, so A may hold anything there."""
        return self.gemm.k[-1].extent % self.per_step != 0

    def is_ready(self, operand: View) -> bool:
        """Whether an operand's elements can be multiplied just as they are stored."""
        return operand.prologue is None and operand.dtype == self.dtype

    def step_of_a(self, a: Var, offset: Expr) -> Expr:
        """One step of one row of the A that `stage_a` returns."""
        if self.words is None:
            return tirx.BufferLoad(a, [offset])
        return tirx.reinterpret(self.dtype, tirx.BufferLoad(a, [tirx.Ramp(offset, 1, self.words.size)]))

    def multiply_add(self, a: Expr, b: Expr, sums: Expr) -> Expr:
        return self.words.multiply_add(a, b, sums) if self.words else a * b + sums

    def start_of(self, layout: Linear, stack: Expr) -> Expr:
        """The offset at which one product of the stack starts in an operand."""
        return layout.offset + offset_of(self.stack, layout, stack)

    def store(self, total: Expr, stack: Expr, row: Expr, column: Expr) -> None:
        """In TVM's IR builder: finish and store one result."""
        at = kit.coordinates(self.stack, stack, truncate=True) | kit.coordinates(self.gemm.m, row, truncate=True)
        self.gemm.store(at | {self.n.var: column}, total)


def find_stacked(func: tirx.PrimFunc, words_for: Callable[[str, str], Words | Declined]) -> StackedProblem | Declined:
    """Describe `func`, or say why it is no product. `words_for` is asked how to multiply two types of 8-bit integer."""
    if isinstance(gemm := kit.find_gemm(func, padding=True, prologues=True), Declined):
        return gemm
    a, b, words = gemm.a, gemm.b, None
    if gemm.sum_type == "int32":
        types = ir.dtype_of(a.value), ir.dtype_of(b.value)
        if not set(types) <= {"int8", "uint8"}:
            return Declined(f"multiplies {' by '.join(types)}; needs floats or 8-bit integers")
        if isinstance(chosen := words_for(*types), Declined):
            return chosen
        words = chosen
    elif not ir.is_float(gemm.sum_type):
        return Declined(f"sums in {gemm.sum_type}; needs floats or int32")
    if not gemm.k or not gemm.n:
        return Declined("has no sum, or a single result")
    if b.is_padded:
        return Declined("its padded operand runs along the output's last axis; needs channels last")
    if a.is_padded and a.prologue is not None:
        return Declined("it computes on its padded operand before multiplying")
    if b.layout is None or not a.linear_indices:
        return Declined("an operand is not indexed linearly")
    borders = overhangs_of(a.linear_indices, sizes := ir.shape_of(a.buffer))
    shape = [size + sum(border) for size, border in zip(sizes, borders, strict=True)]
    a_layout = _layout([index + before for index, (before, _) in zip(a.indices, borders, strict=True)], shape, gemm)
    splits_words = words is not None and a_layout[gemm.k[-1]] != 1
    if splits_words and a.is_padded:
        return Declined("its padded 8-bit operand does not run along K in memory; needs channels last")
    if gathers_a := splits_words or a.prologue is not None:
        axes = gemm.batch + gemm.m + gemm.k
        a_layout = _layout([axis.var for axis in axes], [axis.extent for axis in axes], gemm)
    dtype = gemm.sum_type if gemm.sum_type in ("float64", "int32") else "float32"
    last, per_step = gemm.k[-1], words.size if words else 1
    steps = Axis(last.var, ceil(last.extent / per_step))
    a_layout, b_layout = (
        Linear({**layout.factors, steps: layout[last] * per_step}, layout.offset) for layout in (a_layout, b.layout)
    )
    k, is_constant = (*gemm.k[:-1], steps), kit.can_prepare(func, gemm, b)
    return StackedProblem(gemm, dtype, words, k, gathers_a, a_layout, b_layout, borders, is_constant)


def _layout(indices: list[Expr], shape: list[int], gemm: GemmProblem) -> Linear:
    layout = Linear.of(sum(map(mul, indices, kit.place_values(shape))), gemm.axes)
    assert layout is not None
    return layout


def offset_of(axes: Axes, layout: Linear, index: Expr) -> Expr:
    """The offset for an index that runs over `axes`. Axes that fold into one need no division."""
    if not axes:
        return tirx.const(0, "int32")
    run = kit.even_run(axes, layout)
    outer, length, stride = axes[: -len(run)], kit.size_of(run), layout[axes[-1]]
    if not outer:
        return index * stride
    return offset_of(outer, layout, tirx.truncdiv(index, length)) + tirx.truncmod(index, length) * stride
