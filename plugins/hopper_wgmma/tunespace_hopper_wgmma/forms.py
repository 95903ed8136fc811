"""The forms in which the kernel can compute a GEMM problem: as batches of matrices that TMA can address."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

from tvm import tirx
from tvm.ir import Call, Var

from tunespace.api import Declined
from tunespace.kit import Axes, GemmProblem, View, even_run, ir, size_of
from tunespace_hopper_wgmma.instruction import Wgmma
from tunespace_hopper_wgmma.patches import ImageWindow, find_window

TMA_ALIGNMENT = 16
"""TMA needs every stride but the innermost to be a multiple of this many bytes."""

_MAX_BATCH_AXES = 3  # a tensor map has five dimensions
_CALL_COST = 20  # instructions in a function such as exp, or in a division


@dataclass(frozen=True, eq=False)
class Matrix:
    """An operand, with its rows along M or N and its columns along K; or the output. Strides are in elements."""

    buffer: Var | None
    """The tensor, or None for the workspace that holds a convolution's gathered patches."""
    dtype: str
    row_stride: int
    column_stride: int
    outer_strides: tuple[int, ...]
    """The stride of each batch axis. It is 0 for an axis along which the matrix stays the same."""

    @property
    def is_row_major(self) -> bool:
        return self.column_stride == 1

    @property
    def tma_fault(self) -> str | None:
        """The reason why TMA cannot address the matrix, or None if it can."""
        if 1 not in (self.row_stride, self.column_stride):
            return "is contiguous along neither of its axes"
        for elements in (self.row_stride if self.is_row_major else self.column_stride, *self.outer_strides):
            if (stride := elements * ir.bytes_of(self.dtype)) < 0 or stride % TMA_ALIGNMENT:
                return f"has a stride of {stride} bytes; TMA needs multiples of {TMA_ALIGNMENT}"
        return None


@dataclass(frozen=True, eq=False)
class Form:
    """One way to see the problem. Outer axes of M and N that do not fold into the matrices count as batch axes."""

    gemm: GemmProblem
    wgmma: Wgmma
    batch_axes: Axes
    m_axes: Axes
    n_axes: Axes
    a: Matrix
    b: Matrix
    out: Matrix
    window: ImageWindow | None = None
    """It is set for a convolution whose patches TMA reads straight from the image."""
    gathered: View | None = None
    """The image of a convolution whose patches a first launch copies into a matrix."""

    @cached_property
    def extents(self) -> tuple[int, int, int, int]:
        """The sizes of batch, M, N and K."""
        return size_of(self.batch_axes), size_of(self.m_axes), size_of(self.n_axes), size_of(self.gemm.k)

    @cached_property
    def k_steps(self) -> int:
        """How many stages one tile goes through. Each tap of a window starts a new stage."""
        taps = self.window.taps if self.window else 1
        return taps * -(-self.extents[3] // taps // self.wgmma.k_tile)

    @cached_property
    def epilogue_cost(self) -> int:
        """Roughly how many instructions the epilogue takes for one element."""
        epilogue = self.gemm.epilogue
        cheap = ir.find_all(epilogue, tirx.Add, tirx.Sub, tirx.Mul, tirx.Max, tirx.Min, tirx.Cast, tirx.Select)
        return len(cheap) + _CALL_COST * len(ir.find_all(epilogue, Call, tirx.Div))

    @cached_property
    def swapped(self) -> Form:
        """The transposed product. wgmma's M is 64 at least, but its N goes down to 8."""
        wgmma = replace(self.wgmma, a=self.wgmma.b, b=self.wgmma.a)
        out = replace(self.out, row_stride=self.out.column_stride, column_stride=self.out.row_stride)
        return Form(self.gemm, wgmma, self.batch_axes, self.n_axes, self.m_axes, self.b, self.a, out)


def find_forms(gemm: GemmProblem, wgmma: Wgmma) -> dict[str, Form] | Declined:
    """The forms of a problem, by how operand A is read: `matrix`, `window` or `gathered`. Only A may be padded."""
    if not gemm.k:
        return Declined("sums a single term")
    if gemm.b.is_padded:
        return Declined("both operands are padded")
    layouts = []
    for operand in (gemm.a, gemm.b, gemm.c):
        if operand.layout is None or (operand.layout.offset and not operand.is_padded):
            return Declined(f"{operand.buffer.name} is read from an offset, or is not indexed linearly")
        layouts.append(operand.layout)
    a, b, c = layouts
    slides = any(sum(axis.var in ir.variables(index) for axis in gemm.m + gemm.k) > 1 for index in gemm.a.indices)
    is_convolution = gemm.a.is_padded or (even_run(gemm.k, a) != gemm.k and slides)

    m, n = gemm.m if is_convolution else even_run(gemm.m, a, c), even_run(gemm.n, b, c)
    batch = gemm.batch + tuple(axis for axis in gemm.m + gemm.n if axis not in m + n)
    if len(batch) > (0 if is_convolution else _MAX_BATCH_AXES) or even_run(m, c) != m:
        return Declined("its axes do not fold into batches of matrices; a convolution needs to be NHWC, in one group")
    if even_run(gemm.k, b) != gemm.k or not (is_convolution or even_run(gemm.k, a) == gemm.k):
        return Declined("the axes of its sum are not laid out as one")
    matrices = _matrix(gemm.a, m, gemm.k, batch), _matrix(gemm.b, n, gemm.k, batch), _matrix(gemm.c, m, n, batch)
    plain = Form(gemm, wgmma, batch, m, n, *matrices)
    for matrix in (plain.b,) if is_convolution else (plain.b, plain.a):
        if (declined := _refusal(matrix, wgmma)) is not None:
            return declined
    return _convolutions(plain, gemm.a) if is_convolution else {"matrix": plain}


def _convolutions(plain: Form, image: View) -> dict[str, Form] | Declined:
    if not image.linear_indices:
        return Declined(f"{image.buffer.name} is not indexed linearly")
    k, granule = plain.extents[3], TMA_ALIGNMENT // plain.wgmma.element_bytes
    patches = Matrix(None, image.dtype, -(-k // granule) * granule, 1, ())
    found = {"gathered": replace(plain, a=patches, gathered=image)}
    window = find_window(plain.gemm)
    if window is not None and window.channels % granule == 0:
        found["window"] = replace(plain, a=replace(patches, buffer=image.buffer), window=window)
    return found


def _matrix(operand: View, rows: Axes, columns: Axes, batch: Axes) -> Matrix:
    strides = operand.layout
    assert strides is not None
    column_stride = strides[columns[-1]] if columns else 1
    # A single row is never stepped over, so any stride that TMA takes will do for it.
    lone = -(-size_of(columns) * column_stride // TMA_ALIGNMENT) * TMA_ALIGNMENT
    row_stride = strides[rows[-1]] if rows else lone
    return Matrix(operand.buffer, operand.dtype, row_stride, column_stride, tuple(strides[axis] for axis in batch))


def _refusal(matrix: Matrix, wgmma: Wgmma) -> Declined | None:
    name = "" if matrix.buffer is None else matrix.buffer.name
    if (fault := matrix.tma_fault) is not None:
        return Declined(f"{name} {fault}")
    if not matrix.is_row_major and not wgmma.can_transpose:
        return Declined(f"{name} is not contiguous along K, which wgmma needs of {matrix.dtype}")
    return None
