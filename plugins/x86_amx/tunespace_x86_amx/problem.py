"""A product as the tiles see it: each operand is cut into panels of 32 lines, and K into steps of 64 bytes.

A line is a row of A or a column of B: the values along K that one result needs of that operand.
"""

from dataclasses import dataclass
from functools import cached_property
from math import ceil, prod

from tvm import tirx
from tvm.ir import Expr, Var

from tunespace import kit
from tunespace.api import Declined, Target
from tunespace.kit import Axes, GemmProblem, View, ir
from tunespace_x86_amx.tiles import PRODUCTS, ROW_BYTES, ROWS, TILE_WORDS, WORD_BYTES

PANEL_LINES = 2 * ROWS

_LEAST_FILL = 1 / 32  # a tile instruction does the work of 32 vector instructions at most


@dataclass(frozen=True, eq=False)
class Side:
    """One operand, with the axes that number its lines: M for A, and N for B."""

    gemm: GemmProblem
    view: View
    axes: Axes

    @cached_property
    def lines(self) -> int:
        return kit.size_of(self.axes)

    @property
    def width(self) -> int:
        """The lines in a panel."""
        return min(self.lines, PANEL_LINES)

    @property
    def panels(self) -> int:
        return ceil(self.lines / PANEL_LINES)

    @property
    def tile_lines(self) -> list[int]:
        """The lines in each of a panel's one or two tiles."""
        return [min(ROWS, self.width - first) for first in range(0, self.width, ROWS)]

    @cached_property
    def step_words(self) -> int:
        """The words that one step of a packed panel takes."""
        return len(self.tile_lines) * TILE_WORDS

    def first_line(self, panel: Expr) -> Expr:
        """The last panel moves back to end at the edge. It computes some results again, with the same values."""
        return tirx.min(panel * PANEL_LINES, self.lines - self.width) if self.lines % self.width else panel * self.width

    @cached_property
    def run(self) -> int:
        """How many consecutive values of K are neighbours in memory, and are either all padding or all not."""
        return self._contiguous(self.gemm.k)

    @cached_property
    def has_adjacent_lines(self) -> bool:
        """Whether neighbouring lines are neighbours in memory, as the columns of a K x N matrix are."""
        return self._contiguous(self.axes) == self.lines > 1

    @cached_property
    def line_bytes(self) -> int | None:
        """How far apart the lines start, if they are evenly spaced, unpadded, and each in one piece."""
        layout = self.view.layout
        if layout is None or self.view.is_padded or self.run < kit.size_of(self.gemm.k) or not self.axes:
            return None
        is_even = kit.even_run(self.axes, layout) == self.axes
        return layout[self.axes[-1]] * ir.bytes_of(self.view.dtype) if is_even else None

    def indices(self, batch: Expr, line: Expr, k: Expr) -> list[Expr]:
        """Where an element lies in the operand's tensor."""
        at: dict[Var, Expr] = {}
        for axes, index in ((self.gemm.batch, batch), (self.axes, line), (self.gemm.k, k)):
            at |= kit.coordinates(axes, index, truncate=True)
        return list(ir.substitute_cast(list(self.view.indices), at))

    def bounds_checks(self, indices: list[Expr]) -> list[Expr]:
        """The conditions under which `indices` name an element of the tensor, and not its padding."""
        shape = ir.shape_of(self.view.buffer)
        return [tirx.all(indices[i] >= 0, indices[i] < shape[i]) for i in self._padded_dimensions]

    @cached_property
    def _padded_dimensions(self) -> list[int]:
        if not self.view.is_padded:
            return []
        sizes, bounds = ir.shape_of(self.view.buffer), [index.bounds for index in self.view.linear_indices]
        return [i for i, (size, (low, high)) in enumerate(zip(sizes, bounds, strict=True)) if low < 0 or high >= size]

    def _contiguous(self, axes: Axes) -> int:
        layout, extents = self.view.layout, list[int]()
        for axis in reversed(axes):
            meets_padding = any(self.view.linear_indices[i][axis] for i in self._padded_dimensions)
            if layout is None or layout[axis] != prod(extents) or meets_padding:
                break
            extents.append(axis.extent)
        return prod(extents)


@dataclass(frozen=True, eq=False)
class TileProblem:
    gemm: GemmProblem
    a: Side
    b: Side

    @cached_property
    def batches(self) -> int:
        return kit.size_of(self.gemm.batch)

    @cached_property
    def k(self) -> int:
        return kit.size_of(self.gemm.k)

    @cached_property
    def per_word(self) -> int:
        """The values of K in one word."""
        return WORD_BYTES // ir.bytes_of(self.gemm.a.dtype)

    @property
    def per_step(self) -> int:
        """The values of K that one instruction sums over."""
        return self.per_word * ROW_BYTES // WORD_BYTES

    @cached_property
    def steps(self) -> int:
        return ceil(self.k / self.per_step)

    @property
    def sum_type(self) -> str:
        """The type of the sums in a tile."""
        return "float32" if ir.is_float(self.gemm.a.dtype) else "int32"

    @property
    def fill(self) -> float:
        """The share of the tiles' multiplications that the product needs."""
        rows, columns = (side.width / (len(side.tile_lines) * ROWS) for side in (self.a, self.b))
        return rows * columns * self.k / (self.steps * self.per_step)


def find_tile_problem(func: tirx.PrimFunc, target: Target) -> TileProblem | Declined:
    if isinstance(gemm := kit.find_gemm(func, padding=True), Declined):
        return gemm
    if (gemm.a.dtype, gemm.b.dtype) not in PRODUCTS:
        return Declined(f"multiplies {gemm.a.dtype} by {gemm.b.dtype}; needs two of bfloat16, or two 8-bit integers")
    problem = TileProblem(gemm, Side(gemm, gemm.a, gemm.m), Side(gemm, gemm.b, gemm.n))
    feature, sum_types = (
        ("amx-bf16", ("float32", "bfloat16")) if ir.is_float(gemm.a.dtype) else ("amx-int8", ("int32",))
    )
    if not target.has_feature(feature):
        return Declined(f"needs a CPU with {feature}")
    if gemm.sum_type not in sum_types:
        return Declined(f"sums in {gemm.sum_type}; AMX sums {gemm.a.dtype} in {problem.sum_type}")
    if any(view.is_padded and not view.linear_indices for view in (gemm.a, gemm.b)):
        return Declined("its padded operand is not indexed linearly")
    if not gemm.k or problem.fill < _LEAST_FILL:
        return Declined("M, N and K are so short that the tiles would be nearly empty")
    return problem
