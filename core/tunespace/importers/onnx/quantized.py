"""ONNX's operators on quantised integers.

Products are written here as ONNX defines them, in int32. The pass `integer-products` puts them back into 8 bits.
"""

from typing import Any

from tunespace.importers.onnx.layers import convolved
from tunespace.importers.onnx.packed import FourBit, codes_of
from tunespace.importers.onnx.scope import reads_four_bits, takes_attributes_of
from tunespace.importers.onnx.tensors import dtype_of
from tunespace.kit import ops
from tunespace.kit.ops import Value

CONVERTERS = converts = ops.Converters()


def _spread(parameter: Value, like: Value, axis: int, block_size: int = 0) -> Value:
    """A scale or a zero point, shaped to broadcast against a tensor. It is one, or one a slice or a block."""
    if parameter.count == 1:
        return ops.reshape(parameter, ())
    if block_size:
        axis = ops.axis_of(axis, like.rank)
        blocks = ops.ceil_div(like.shape[axis], block_size)
        ops.require_equal(parameter.shape[axis], blocks, "the numbers of scales and of blocks,")
        return ops.narrow(ops.repeat(parameter, axis, block_size), axis, 0, like.shape[axis])
    return ops.along(parameter, axis, like.rank) if parameter.rank == 1 else parameter


def _centred(x: Value, zero: Value | None, axis: int, block_size: int = 0) -> Value:
    if zero is None or ((known := ops.known(zero)) is not None and not known.any()):
        return ops.cast(x, "int32")
    return ops.cast(x, "int32") - ops.cast(_spread(zero, x, axis, block_size), "int32")


def _saturated(real: Value, zero: Value) -> Value:
    shifted = ops.widened(ops.rounded(real, "rint")) + ops.cast(zero, ops.wide_type(real.dtype))
    clipped = ops.clip(shifted, *(ops.extreme(zero.dtype, largest=end) for end in (False, True)))
    return ops.cast(ops.cast(clipped, "int32"), zero.dtype)  # a direct cast to a narrow type would go through int64


@converts("QuantizeLinear")
def _quantize(
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    zero = ops.constant(0, dtype_of(output_dtype) if output_dtype else "uint8") if zero is None else zero
    dtype = dtype_of(precision) if precision else scale.dtype if scale.is_float else "float32"
    real = ops.cast(x, dtype) / ops.cast(_spread(scale, x, axis, block_size), dtype)
    return _saturated(real, _spread(zero, x, axis, block_size))


@converts("DequantizeLinear")
@reads_four_bits
def dequantized(
    x: Value | FourBit,
    scale: Value,
    zero: Value | FourBit | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    """`(x - zero) * scale`, rounded once. ONNX Runtime's operators also allow a zero point that is a float."""
    x, zero = codes_of(x), None if zero is None else codes_of(zero)
    factor = ops.widened(_spread(scale, x, axis, block_size))
    if zero is not None and zero.is_float:
        centred = ops.cast(x, factor.dtype) - ops.cast(_spread(zero, x, axis, block_size), factor.dtype)
    else:
        centred = ops.cast(_centred(x, zero, axis, block_size), factor.dtype)
    return ops.cast(centred * factor, dtype_of(output_dtype) if output_dtype else scale.dtype)


def _range_with_zero(x: Value) -> tuple[Value, Value]:
    """The least and the greatest of 0 and the elements of a float32 tensor. One of them is NaN if any element is.

    Read as signed integers, the bits of positive floats are in order and above all others. Read as unsigned ones, the
    same holds for the magnitudes of negative floats. So each end takes one integer comparison for each element.
    """

    def farthest(dtype: str, zero_bits: int) -> Value:
        bits = ops.reshape(ops.extremum(ops.reinterpret(x, dtype), range(x.rank), "max"), ())
        return ops.reinterpret(ops.maximum(bits, zero_bits), "float32")

    return farthest("uint32", 0x80000000), farthest("int32", 0)


@converts("DynamicQuantizeLinear")
def _dynamic_quantize(x: Value) -> list[Value]:
    low, high = _range_with_zero(x)
    span = high - low
    scale = ops.where(ops.equal(span, 0), 1, span / 255)
    zero = _saturated(-low / scale, ops.constant(0, "uint8"))
    return [_saturated(x / scale, zero), scale, zero]


@converts("MatMulInteger")
def _matmul_integer(a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None) -> Value:
    return ops.wide_matmul(_centred(a, a_zero, -2), _centred(b, b_zero, -1))


@converts("ConvInteger")
@takes_attributes_of(convolved)
def _conv_integer(
    x: Value, weight: Value, x_zero: Value | None = None, w_zero: Value | None = None, **attributes: Any
) -> Value:
    return convolved(_centred(x, x_zero, 1), _centred(weight, w_zero, 0), **attributes)


def _requantized(total: Value, first: Value, second: Value, scale: Value, zero: Value) -> Value:
    return _saturated(
        ops.cast(total, "float32") * (ops.widened(first) * ops.widened(second) / ops.widened(scale)), zero
    )


@converts("QLinearMatMul")
def _qlinear_matmul(
    a: Value, a_scale: Value, a_zero: Value, b: Value, b_scale: Value, b_zero: Value, *output: Value
) -> Value:
    scales = _spread(a_scale, a, -2), _spread(b_scale, b, -1)
    return _requantized(_matmul_integer(a, b, a_zero, b_zero), *scales, *(ops.reshape(each, ()) for each in output))


@converts("QLinearConv")
@takes_attributes_of(convolved)
def _qlinear_conv(*inputs: Value, **attributes: Any) -> Value:
    x, x_scale, x_zero, weight, w_scale, w_zero, scale, zero, *bias = inputs
    sums = convolved(_centred(x, x_zero, 1), _centred(weight, w_zero, 0), **attributes)
    total = ops.with_channel_bias(sums, bias[0] if bias else None, "int32")
    return _requantized(total, x_scale, _spread(w_scale, total, 1), scale, zero)
