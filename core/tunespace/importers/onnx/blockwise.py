"""ONNX Runtime's operators on weights that are quantised in blocks, from the domain `com.microsoft`."""

from tunespace.importers.onnx.packed import FourBit, codes_of, unpacked
from tunespace.importers.onnx.quantized import dequantized
from tunespace.importers.onnx.scope import reads_four_bits
from tunespace.kit import ops
from tunespace.kit.ops import CannotConvert, Value

CONVERTERS = converts = ops.Converters()


def _require_supported(bits: int, block_size: int) -> None:
    if bits not in (2, 4, 8):
        raise CannotConvert(f"its codes have {bits} bits, and only 2, 4 and 8 are supported")
    if block_size < 16 or block_size.bit_count() != 1:
        raise CannotConvert(f"its block_size is {block_size}, and must be a power of 2 from 16 on", "correct the model")


def _zero_points(given: Value | None, scales: Value, bits: int) -> Value:
    """One zero point for each scale, or one for all. Bytes hold several, and each row of them starts on a new byte."""
    if given is None:
        return ops.constant(2 ** (bits - 1), "uint8")
    if given.is_float:
        return ops.reshape(given, scales.shape)
    *rows, blocks = scales.shape
    in_rows = ops.reshape(given, (*rows, ops.ceil_div(blocks * bits, 8)))
    return ops.narrow(unpacked(in_rows, bits), -1, 0, blocks)


@converts("MatMulNBits")
def _matmul_n_bits(
    a: Value,
    b: Value,
    scales: Value,
    zero_points: Value | None = None,
    g_idx: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Value:
    """`accuracy_level` only permits rounding the activations, so they are multiplied as they are at every level."""
    _require_supported(bits, block_size)
    if g_idx is not None:
        raise CannotConvert("the input g_idx is not supported", "quantise the model without reordering its rows")
    if weight_prepacked:
        raise CannotConvert("weight_prepacked is not supported", "export the model with its weights in the plain order")
    if b.count == 0:
        raise CannotConvert("its weight is empty", "remove the projection that the model leaves out")
    ops.require_equal(a.shape[-1], K, "the input's last size and K,")
    blocks = ops.ceil_div(K, block_size)
    codes = unpacked(ops.reshape(b, (N, blocks * block_size * bits // 8)), bits)
    scales = ops.reshape(scales, (N, blocks))
    weight = dequantized(codes, scales, _zero_points(zero_points, scales, bits), axis=1, block_size=block_size)
    # The last block is stored whole. Zeros in the input cancel its unused part, and the weight needs no slicing.
    return ops.matmul(ops.pad(a, [-1], [0], [blocks * block_size - K]), ops.swap_axes(weight), bias)


@converts("GatherBlockQuantized")
@reads_four_bits
def _gather_block_quantized(
    data: Value | FourBit,
    indices: Value,
    scales: Value,
    zero_points: Value | FourBit | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    _require_supported(bits, block_size)
    codes, zero = codes_of(data), None if zero_points is None else codes_of(zero_points)
    if data.dtype == "uint8":
        if bits < 8 and ops.axis_of(quantize_axis, codes.rank) != codes.rank - 1:
            raise CannotConvert("bytes that hold several codes are supported only with the last axis as quantize_axis")
        codes, zero = unpacked(codes, bits), _zero_points(zero, scales, bits)
    table = dequantized(codes, scales, zero, axis=quantize_axis, block_size=block_size)
    axis, indices = ops.axis_of(gather_axis, table.rank), ops.cast(indices, "int64")
    length = table.shape[axis]
    rows = ops.gather(table, [ops.where(indices < 0, indices + length, indices)], axis)
    is_inside = (indices >= -length) & (indices < length)  # any other index gives zeros
    return ops.where(ops.reshape(is_inside, (*indices.shape, *[1] * (table.rank - axis - 1))), rows, 0)
