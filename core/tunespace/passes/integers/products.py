"""A product of two quantised tensors, written as the product of their codes.

    sum((a - za) * (b - zb)) = sum(a * b) - zb * sum(a) - za * sum(b - zb)

Both sides wrap around alike in int32, so they are equal even where a part of the right side overflows.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from operator import mul

from tunespace.api import Declined
from tunespace.kit import ops
from tunespace.kit.ops import Size, Value, Window
from tunespace.passes.folding import is_constant, stored
from tunespace.passes.integers.operands import Quantized

_MOST_TERMS = (2**31 - 1) // 255**2  # of a sum that fits int32 whatever the codes and the zero points are
_WORD_BYTES = 4  # the dot-product instructions of CPUs and GPUs multiply this many neighbouring bytes at once


def integer_matmul(product: Value, a: Quantized, b: Quantized) -> Value | Declined:
    if not a.is_uniform_along(-1) or not b.is_uniform_along(-2):
        return Declined("a scale or a zero point changes along the sum")
    if isinstance(fits := _fits_int32(product, a.codes.shape[-1]), Declined):
        return fits
    sums = ops.wide_matmul(a.codes, b.codes)
    if b.zero is not None:
        sums = sums - _sum_of(a.codes, [a.codes.rank - 1]) * _wide(b.zero)
    if a.zero is not None:
        sums = sums - _sum_of(b.codes, [b.codes.rank - 2], b.zero) * _wide(a.zero)
    return _scaled(sums, a.scale, b.scale)


def integer_convolution(product: Value, image: Quantized, weight: Quantized) -> Value | Declined:
    rank, window = product.rank, dict(product.attributes)
    if not image.is_uniform_along(*range(rank)) or not weight.is_uniform_along(*range(1, rank)):
        return Declined("needs one scale and zero point for the image, and at most one for each output channel")
    if set(window["spread"]) != {1} and (image.zero is not None or weight.zero is not None):
        return Declined("it is a transposed convolution with a stride and a zero point")
    if isinstance(fits := _fits_int32(product, ops.product(weight.codes.shape[1:])), Declined):
        return fits
    pixels = image.codes
    if image.zero is not None:  # the padding stands for the value 0, whose code is the zero point
        pixels = ops.pad(pixels, range(2, rank), window["before"], window["after"], image.zero)
        window |= dict.fromkeys(("before", "after"), (0,) * (rank - 2))
    convolution = replace(product, inputs=(pixels, weight.codes), dtype="int32", attributes=window)
    sums = _in_whole_words(convolution)
    if weight.zero is not None:
        sums = sums - _window_sums(convolution) * _wide(ops.along(weight.zero, 1, rank))
    if image.zero is not None:
        sums = sums - ops.along(_sum_of(weight.codes, range(1, rank), weight.zero), 1, rank) * _wide(image.zero)
    return _scaled(sums, image.scale, None if weight.scale is None else ops.along(weight.scale, 1, rank))


def _in_whole_words(convolution: Value) -> Value:
    """The convolution with channels of zeros added until a pixel fills whole words, which three colours do not."""
    pixels, weight = convolution.inputs
    channels = weight.shape[1]
    if convolution.attributes["groups"] > 1 or not is_constant(weight) or not (extra := -channels % _WORD_BYTES):
        return convolution
    zeros = ops.full(ops.with_size(weight.shape, 1, extra), 0, weight.dtype)
    return replace(convolution, inputs=(ops.pad(pixels, [1], [0], [extra]), stored(ops.concat([weight, zeros], 1))))


def _fits_int32(product: Value, terms: Size) -> bool | Declined:
    """A product in int32 wraps around already. One in floats must not start to."""
    if product.is_float and not ops.is_at_least(_MOST_TERMS, terms):
        return Declined(f"a sum of {terms} terms could overflow int32, which holds {_MOST_TERMS} at the most")
    return True


def _wide(codes: Value) -> Value:
    return ops.cast(codes, "int32")


def _sum_of(codes: Value, axes: Sequence[int], zero: Value | None = None) -> Value:
    """The sums of `codes - zero` over some axes. Those of a weight are computed at export."""
    total = ops.total(_wide(codes), axes)
    if zero is not None:
        total = total - _wide(zero) * ops.product(codes.shape[axis] for axis in axes)
    return stored(total) if is_constant(total) else total


def _window_sums(convolution: Value) -> Value:
    """For each result of a convolution, the sum of the pixels that it reads. It broadcasts against the result."""
    (pixels, weight), window = convolution.inputs, convolution.attributes
    groups, places = window["groups"], tuple(range(2, pixels.rank))
    if groups == 1:
        by_group = _sum_of(pixels, [1])
    else:
        in_groups = ops.reshape(pixels, ops.with_size(pixels.shape, 1, groups, weight.shape[1]))
        by_group = ops.squeeze(_sum_of(in_groups, [2]), 2)
    steps = (window[name] for name in ("strides", "dilations", "before", "after"))
    windows = tuple(Window(int(taps), *rest) for taps, *rest in zip(weight.shape[2:], *steps, strict=True))
    sums = ops.sum_pool(by_group, axes=places, windows=windows)
    return sums if groups == 1 else ops.repeat(sums, 1, weight.shape[0] // groups)


def _scaled(sums: Value, *scales: Value | None) -> Value:
    given = [scale for scale in scales if scale is not None]
    return ops.cast(sums, "float32") * reduce(mul, given) if given else sums
