"""The operators that a workload spec can name. Each returns its inputs and its result in the wide type."""

from collections.abc import Callable
from dataclasses import dataclass

from tvm import te, tirx, topi

from tunespace.api import ir
from tunespace.errors import TunespaceError

Made = tuple[list[te.Tensor], te.Tensor]

_NORM_EPSILON = 1e-5


@dataclass(frozen=True)
class Types:
    a: str
    b: str
    accumulator: str
    output: str


@dataclass(frozen=True)
class Operator:
    sizes: str
    make: Callable[..., Made]


def _product(types: Types, batch: tuple[int, ...], m: int, n: int, k: int, ta: int, tb: int) -> Made:
    a = te.placeholder((*batch, k, m) if ta else (*batch, m, k), types.a, "A")
    b = te.placeholder((*batch, n, k) if tb else (*batch, k, n), types.b, "B")
    r = te.reduce_axis((0, k), "k")

    def element(*axes: tirx.Var) -> tirx.Expr:
        *z, i, j = axes
        x, y = a[(*z, r, i) if ta else (*z, i, r)], b[(*z, j, r) if tb else (*z, r, j)]
        return te.sum(x.astype(types.accumulator) * y.astype(types.accumulator), axis=r)

    return [a, b], te.compute((*batch, m, n), element, "C")


def matmul(types: Types, m: int, n: int, k: int, *, ta: int = 0, tb: int = 0) -> Made:
    return _product(types, (), m, n, k, ta, tb)


def dense(types: Types, m: int, n: int, k: int) -> Made:
    return _product(types, (), m, n, k, 0, 1)


def gemv(types: Types, n: int, k: int) -> Made:
    return dense(types, 1, n, k)


def batch_matmul(types: Types, batch: int, m: int, n: int, k: int, *, ta: int = 0, tb: int = 0) -> Made:
    return _product(types, (batch,), m, n, k, ta, tb)


def conv2d(
    types: Types,
    n: int,
    h: int,
    w: int,
    c: int,
    k: int,
    r: int,
    s: int,
    *,
    stride: int = 1,
    pad: int | None = None,
) -> Made:
    """NHWC by HWIO. By default the padding is half the filter."""
    pad_h, pad_w = (r // 2, s // 2) if pad is None else (pad, pad)
    if stride < 1 or h + 2 * pad_h < r or w + 2 * pad_w < s:
        raise TunespaceError("conv2d needs a stride of at least 1, and a filter no larger than the padded image")
    x, weight = te.placeholder((n, h, w, c), types.a, "X"), te.placeholder((r, s, c, k), types.b, "W")
    padded = topi.nn.pad(x, (0, pad_h, pad_w, 0), name="padded") if pad_h or pad_w else x
    dy, dx, channel = te.reduce_axis((0, r), "dy"), te.reduce_axis((0, s), "dx"), te.reduce_axis((0, c), "c")

    def element(image: tirx.Var, y: tirx.Var, x: tirx.Var, f: tirx.Var) -> tirx.Expr:
        pixel = padded[image, y * stride + dy, x * stride + dx, channel].astype(types.accumulator)
        return te.sum(pixel * weight[dy, dx, channel, f].astype(types.accumulator), axis=[dy, dx, channel])

    shape = (n, (h + 2 * pad_h - r) // stride + 1, (w + 2 * pad_w - s) // stride + 1, k)
    return [x, weight], te.compute(shape, element, "conv")


def _rows(types: Types, m: int, n: int, *, floats_only: bool = True) -> tuple[te.Tensor, te.Tensor]:
    if floats_only and not ir.is_float(types.accumulator):
        raise TunespaceError("softmax and the norms need a floating-point dtype, such as f32")
    x = te.placeholder((m, n), types.a, "X")
    return x, x if types.a == types.accumulator else topi.cast(x, types.accumulator)


def _mean(m: int, n: int, term: Callable[[tirx.Var, tirx.Var], tirx.Expr], name: str) -> te.Tensor:
    r = te.reduce_axis((0, n), "k")
    total = te.compute((m,), lambda i: te.sum(term(i, r), axis=r), f"{name}_sum")
    return te.compute((m,), lambda i: total[i] * tirx.const(1 / n, total.dtype), name)


def softmax(types: Types, m: int, n: int, *, axis: int = 1) -> Made:
    x, wide = _rows(types, m, n)
    return [x], topi.nn.softmax(wide, _axis(axis))


def rms_norm(types: Types, m: int, n: int) -> Made:
    x, wide = _rows(types, m, n)
    gain = te.placeholder((n,), types.b, "gain")
    square = _mean(m, n, lambda i, r: wide[i, r] * wide[i, r], "square")
    scale = te.compute((m,), lambda i: tirx.rsqrt(square[i] + tirx.const(_NORM_EPSILON, wide.dtype)), "scale")
    return [x, gain], te.compute((m, n), lambda i, j: wide[i, j] * scale[i] * gain[j].astype(wide.dtype), "norm")


def layer_norm(types: Types, m: int, n: int) -> Made:
    x, wide = _rows(types, m, n)
    gain, shift = te.placeholder((n,), types.b, "gain"), te.placeholder((n,), types.b, "shift")
    mean = _mean(m, n, lambda i, r: wide[i, r], "mean")
    variance = _mean(m, n, lambda i, r: (wide[i, r] - mean[i]) * (wide[i, r] - mean[i]), "variance")

    def element(i: tirx.Var, j: tirx.Var) -> tirx.Expr:
        normal = (wide[i, j] - mean[i]) * tirx.rsqrt(variance[i] + tirx.const(_NORM_EPSILON, wide.dtype))
        return normal * gain[j].astype(wide.dtype) + shift[j].astype(wide.dtype)

    return [x, gain, shift], te.compute((m, n), element, "norm")


def row_sum(types: Types, m: int, n: int, *, axis: int = 1) -> Made:
    x, wide = _rows(types, m, n, floats_only=False)
    return [x], topi.sum(wide, _axis(axis))


def transpose(types: Types, m: int, n: int) -> Made:
    x, wide = _rows(types, m, n, floats_only=False)
    return [x], te.compute((n, m), lambda i, j: wide[j, i], "transposed")


def _axis(axis: int) -> int:
    if axis > 1:
        raise TunespaceError(f"axis must be 0 or 1, not {axis}")
    return axis


OPERATORS = {
    "matmul": Operator("MxNxK", matmul),
    "dense": Operator("MxNxK", dense),
    "gemv": Operator("NxK", gemv),
    "batch_matmul": Operator("BxMxNxK", batch_matmul),
    "conv2d": Operator("NxHxWxCxKxRxS", conv2d),
    "softmax": Operator("MxN", softmax),
    "rms_norm": Operator("MxN", rms_norm),
    "layer_norm": Operator("MxN", layer_norm),
    "sum": Operator("MxN", row_sum),
    "transpose": Operator("MxN", transpose),
}
