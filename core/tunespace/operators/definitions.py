"""What each operator computes. Each function returns its inputs and its result in the wide type."""

from collections.abc import Callable

import tvm.topi as topi
from tvm import te, tirx

from tunespace.api import OperatorTypes as Types
from tunespace.kit import ir
from tunespace.operators.quantized import quantized_dense

Made = tuple[list[te.Tensor], te.Tensor]
Definition = Callable[..., Made]

_NORM_EPSILON = 1e-5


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


def dense(types: Types, m: int, n: int, k: int, *, weights: str = "", group: int = 0) -> Made:
    if weights:
        return quantized_dense(types, m, n, k, weights, group or k)
    if group:
        raise ValueError("`group` is for quantised weights; also give their type, as in weights=i4")
    return _product(types, (), m, n, k, 0, 1)


def gemv(types: Types, n: int, k: int, *, weights: str = "", group: int = 0) -> Made:
    return dense(types, 1, n, k, weights=weights, group=group)


def batch_matmul(types: Types, batch: int, m: int, n: int, k: int, *, ta: int = 0, tb: int = 0) -> Made:
    return _product(types, (batch,), m, n, k, ta, tb)


def conv2d(
    types: Types, n: int, h: int, w: int, c: int, k: int, r: int, s: int, *, stride: int = 1, pad: int | None = None
) -> Made:
    """A convolution of an NHWC image by an HWIO filter. By default the padding is half the filter."""
    x, padded, (p, q) = _image(types, (n, h, w, c), (r, s), stride, pad)
    weight = te.placeholder((r, s, c, k), types.b, "W")
    dy, dx, channel = te.reduce_axis((0, r), "dy"), te.reduce_axis((0, s), "dx"), te.reduce_axis((0, c), "c")

    def element(image: tirx.Var, y: tirx.Var, x: tirx.Var, f: tirx.Var) -> tirx.Expr:
        pixel = padded[image, y * stride + dy, x * stride + dx, channel].astype(types.accumulator)
        return te.sum(pixel * weight[dy, dx, channel, f].astype(types.accumulator), axis=[dy, dx, channel])

    return [x, weight], te.compute((n, p, q, k), element, "conv")


def conv2d_transpose(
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
    extra: int = 0,
) -> Made:
    """The gradient of the image of a convolution from K channels to C, whose weight it takes."""
    pad_h, pad_w = (r // 2, s // 2) if pad is None else (pad, pad)
    shape = (n, (h - 1) * stride - 2 * pad_h + r + extra, (w - 1) * stride - 2 * pad_w + s + extra, k)
    if stride < 1 or pad_h >= r or pad_w >= s or extra >= stride or min(shape) < 1:
        raise ValueError("conv2d_transpose needs a padding below the filter's size, and `extra` below the stride")
    x, weight = te.placeholder((n, h, w, c), types.a, "X"), te.placeholder((r, s, k, c), types.b, "W")
    spread = topi.nn.dilate(x, (1, stride, stride, 1), name="spread") if stride > 1 else x
    before = (0, r - 1 - pad_h, s - 1 - pad_w, 0)
    padded = topi.nn.pad(spread, before, (0, before[1] + extra, before[2] + extra, 0), name="padded")
    dy, dx, channel = te.reduce_axis((0, r), "dy"), te.reduce_axis((0, s), "dx"), te.reduce_axis((0, c), "c")

    def element(image: tirx.Var, y: tirx.Var, x: tirx.Var, f: tirx.Var) -> tirx.Expr:
        pixel, tap = padded[image, y + dy, x + dx, channel], weight[r - 1 - dy, s - 1 - dx, f, channel]
        return te.sum(pixel.astype(types.accumulator) * tap.astype(types.accumulator), axis=[dy, dx, channel])

    return [x, weight], te.compute(shape, element, "conv")


def conv2d_wgrad(
    types: Types, n: int, h: int, w: int, c: int, k: int, r: int, s: int, *, stride: int = 1, pad: int | None = None
) -> Made:
    """The gradient of the weight of the `conv2d` of the same sizes, from its image and its result's gradient."""
    x, padded, (p, q) = _image(types, (n, h, w, c), (r, s), stride, pad)
    gradient = te.placeholder((n, p, q, k), types.b, "dY")
    image, y, column = te.reduce_axis((0, n), "n"), te.reduce_axis((0, p), "y"), te.reduce_axis((0, q), "x")

    def element(dy: tirx.Var, dx: tirx.Var, channel: tirx.Var, f: tirx.Var) -> tirx.Expr:
        pixel = padded[image, y * stride + dy, column * stride + dx, channel].astype(types.accumulator)
        return te.sum(pixel * gradient[image, y, column, f].astype(types.accumulator), axis=[image, y, column])

    return [x, gradient], te.compute((r, s, c, k), element, "dW")


def _image(
    types: Types, shape: tuple[int, int, int, int], taps: tuple[int, int], stride: int, pad: int | None
) -> tuple[te.Tensor, te.Tensor, list[int]]:
    """An image, the same with its padding, and the height and width of its convolution."""
    padding = [size // 2 if pad is None else pad for size in taps]
    spans = [size + 2 * border - tap for size, border, tap in zip(shape[1:3], padding, taps, strict=True)]
    if stride < 1 or min(spans) < 0:
        raise ValueError("conv2d needs a stride of at least 1, and a filter no larger than the padded image")
    x = te.placeholder(shape, types.a, "X")
    return x, topi.nn.pad(x, (0, *padding, 0), name="padded") if any(padding) else x, [n // stride + 1 for n in spans]


def _rows(types: Types, m: int, n: int, *, floats_only: bool = True) -> tuple[te.Tensor, te.Tensor]:
    if floats_only and not ir.is_float(types.accumulator):
        raise ValueError("softmax and the norms need a floating-point dtype, such as f32")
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
        raise ValueError(f"axis must be 0 or 1, not {axis}")
    return axis
