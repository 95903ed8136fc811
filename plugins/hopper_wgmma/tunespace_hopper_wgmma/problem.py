"""A fused contraction as the kernel sees it: batches of matrices that TMA can address."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

from tvm import tirx
from tvm.ir import Call, Var

from tunespace.api import Axis, Declined, FusedContraction, Operand, ir
from tunespace_hopper_wgmma.convolution import Window, find_window
from tunespace_hopper_wgmma.instruction import Wgmma

TMA_ALIGNMENT = 16
"""In bytes, of every stride but the innermost."""

_MAX_BATCH_AXES = 3  # a tensor map has five dimensions
_CALL_COST = 20

Axes = tuple[Axis, ...]
Strides = Mapping[Axis, int]


@dataclass(frozen=True, eq=False)
class Matrix:
    """An operand, with its rows along M or N and its columns along K; or the output. Strides are in elements."""

    buffer: Var | None
    """None for the workspace that holds a convolution's gathered patches."""
    dtype: str
    row_stride: int
    column_stride: int
    outer_strides: tuple[int, ...]
    """One for each batch axis; 0 where the matrix is the same all along it."""

    @property
    def is_row_major(self) -> bool:
        return self.column_stride == 1

    @property
    def tma_fault(self) -> str | None:
        """Why TMA cannot address it, if it cannot."""
        if 1 not in (self.row_stride, self.column_stride):
            return "is contiguous along neither of its axes"
        for stride in (self.row_stride if self.is_row_major else self.column_stride, *self.outer_strides):
            if stride < 0 or stride * ir.bytes_of(self.dtype) % TMA_ALIGNMENT:
                return (
                    f"has a stride of {stride * ir.bytes_of(self.dtype)} bytes; TMA needs multiples of {TMA_ALIGNMENT}"
                )
        return None


@dataclass(frozen=True, eq=False)
class Problem:
    fused: FusedContraction
    wgmma: Wgmma
    batch_axes: Axes
    m_axes: Axes
    n_axes: Axes
    a: Matrix
    b: Matrix
    out: Matrix
    window: Window | None = None
    """For a convolution whose patches TMA reads straight from the image."""
    gathered: Operand | None = None
    """For one whose patches a first launch copies into a matrix."""

    @cached_property
    def extents(self) -> tuple[int, int, int, int]:
        """Batch, M, N and K."""
        groups = (self.batch_axes, self.m_axes, self.n_axes, self.fused.contraction.k)
        batch, m, n, k = (prod(x.extent for x in axes) for axes in groups)
        return batch, m, n, k

    @cached_property
    def k_steps(self) -> int:
        """Stages for one tile. Each tap of a window starts a new one."""
        taps = self.window.taps if self.window else 1
        return taps * -(-self.extents[3] // taps // self.wgmma.k_tile)

    @cached_property
    def epilogue_cost(self) -> int:
        """Roughly, its instructions for one element."""
        epilogue = self.fused.epilogue
        cheap = ir.find_all(epilogue, tirx.Add, tirx.Sub, tirx.Mul, tirx.Max, tirx.Min, tirx.Cast, tirx.Select)
        return len(cheap) + _CALL_COST * len(ir.find_all(epilogue, Call, tirx.Div))

    @cached_property
    def swapped(self) -> Problem:
        """The transposed product. wgmma's M is 64 at least, but its N goes down to 8."""
        wgmma = replace(self.wgmma, a=self.wgmma.b, b=self.wgmma.a)
        out = replace(self.out, row_stride=self.out.column_stride, column_stride=self.out.row_stride)
        return Problem(self.fused, wgmma, self.batch_axes, self.n_axes, self.m_axes, self.b, self.a, out)


def find_problems(fused: FusedContraction, wgmma: Wgmma) -> dict[str, Problem] | Declined:
    """The ways to compute it, by how operand A is read: `matrix`, `window` or `gathered`."""
    con = fused.contraction
    if not con.k:
        return Declined("sums a single term")
    # A is the padded operand, if there is one. Otherwise N is the axis along which the output is contiguous.
    if con.b.buffer in fused.padded if fused.padded else con.c.innermost(con.m) > con.c.innermost(con.n):
        con, wgmma = con.swapped(), replace(wgmma, a=wgmma.b, b=wgmma.a)
    if con.b.buffer in fused.padded:
        return Declined("both operands are padded")
    found = [fused.strides(x) for x in (con.a, con.b, con.c)]
    layouts = []
    for operand, each in zip((con.a, con.b, con.c), found, strict=True):
        if isinstance(each, Declined):
            return each
        if each[1] and not (operand is con.a and fused.padded):
            return Declined(f"{operand.buffer.name} is read from an offset")
        layouts.append(each[0])
    a, b, c = layouts
    slides = any(sum(x.var in ir.variables(i) for x in con.m + con.k) > 1 for i in con.a.indices)
    is_convolution = bool(fused.padded) or (_inner_run(con.k, a) != con.k and slides)

    m = con.m if is_convolution else _inner_run(con.m, a, c)
    n = _inner_run(con.n, b, c)
    batch = con.batch + con.m[: len(con.m) - len(m)] + con.n[: len(con.n) - len(n)]
    if len(batch) > (0 if is_convolution else _MAX_BATCH_AXES) or _inner_run(m, c) != m:
        return Declined("its axes do not fold into batches of matrices; a convolution needs to be NHWC, in one group")
    if _inner_run(con.k, b) != con.k or not (is_convolution or _inner_run(con.k, a) == con.k):
        return Declined("the axes of its sum are not laid out as one")
    plain = Problem(
        fused,
        wgmma,
        batch,
        m,
        n,
        _matrix(con.a, a, m, con.k, batch),
        _matrix(con.b, b, n, con.k, batch),
        _matrix(con.c, c, m, n, batch),
    )
    if (declined := _refusal(plain.b, wgmma)) is not None:
        return declined
    if is_convolution:
        return _convolutions(plain, con.a)
    declined = _refusal(plain.a, wgmma)
    return {"matrix": plain} if declined is None else declined


def _convolutions(plain: Problem, image: Operand) -> dict[str, Problem]:
    k, granule = plain.extents[3], TMA_ALIGNMENT // plain.wgmma.element_bytes
    patches = Matrix(None, image.dtype, -(-k // granule) * granule, 1, ())
    found = {"gathered": replace(plain, a=patches, gathered=image)}
    window = find_window(plain.fused, image, plain.m_axes)
    if window is not None and window.channels % granule == 0:
        found["window"] = replace(plain, a=replace(patches, buffer=image.buffer), window=window)
    return found


def _inner_run(axes: Axes, *layouts: Strides) -> Axes:
    """The innermost axes that lie in every one of `layouts` as a single axis would."""
    start = max(len(axes) - 1, 0)
    while start > 0 and all(x[axes[start - 1]] == x[axes[start]] * axes[start].extent for x in layouts):
        start -= 1
    return axes[start:]


def _matrix(operand: Operand, strides: Strides, rows: Axes, columns: Axes, batch: Sequence[Axis]) -> Matrix:
    column_stride = strides[columns[-1]] if columns else 1
    # A single row is never stepped over, so any stride that TMA takes will do for it.
    lone = -(-prod(x.extent for x in columns) * column_stride // TMA_ALIGNMENT) * TMA_ALIGNMENT
    row_stride = strides[rows[-1]] if rows else lone
    return Matrix(operand.buffer, operand.dtype, row_stride, column_stride, tuple(strides[x] for x in batch))


def _refusal(matrix: Matrix, wgmma: Wgmma) -> Declined | None:
    name = "" if matrix.buffer is None else matrix.buffer.name
    if (fault := matrix.tma_fault) is not None:
        return Declined(f"{name} {fault}")
    if not matrix.is_row_major and not wgmma.can_transpose:
        return Declined(f"{name} is not contiguous along K, which wgmma needs of {matrix.dtype}")
    return None
