"""The exponential that turns scores into weights. It is cheaper than a general one, as no argument is positive."""

from math import e, log2

import tvm.tirx.script.builder as T
from tvm import tirx
from tvm.ir import Expr

from tunespace_attention.cpu.vectors import multiply_add, repeated

LOWEST = -3.4028234663852886e38
"""The lowest finite float32. A running maximum starts here, so that minus infinity less the maximum is not NaN."""

_POWER = (1.0, 0.693146978, 0.240222421, 0.0555073374, 0.00967151279, 0.00132647273)
"""A minimax fit of 2 to the x, for x between -1/2 and 1/2."""
_LEAST_EXPONENT = -100  # smaller weights become 0: times a value they could be subnormal, which is very slow
_ROUNDER = 1.5 * 2**23  # added to a float, it leaves the nearest integer in the low bits
_ROUNDER_BITS = 0x4B400000
_EXPONENT_BIAS = 127
_MANTISSA_BITS = 23


def weight_of(score: Expr, peak: Expr, scale: float, lanes: int) -> Expr:
    """`exp((score - peak) * scale)` for vectors with `score <= peak`. Minus infinity gives 0, and NaN gives NaN."""
    floats, integers, factor = f"float32x{lanes}", f"int32x{lanes}", scale * log2(e)
    gap = T.Bind(score - peak)
    # The weight is 2 ** whole * 2 ** fraction. The first factor is built halved and the second doubled, which keeps it
    # above 1. So their product is never subnormal, even in the lanes that are thrown away.
    bias = _EXPONENT_BIAS - 1
    rounded = multiply_add(gap, repeated(factor, lanes), repeated(_ROUNDER + bias, lanes))
    bits = T.Bind(tirx.reinterpret(integers, rounded))
    minus_whole = T.Bind((_ROUNDER_BITS + bias - bits).astype(floats))
    fraction = T.Bind(multiply_add(gap, repeated(factor, lanes), minus_whole))
    doubled = repeated(2 * _POWER[-1], lanes)
    for coefficient in reversed(_POWER[:-1]):
        doubled = doubled * fraction + repeated(2 * coefficient, lanes)
    weight = doubled * tirx.reinterpret(floats, bits << _MANTISSA_BITS)
    return T.Bind(tirx.Select(gap < repeated(_LEAST_EXPONENT / factor, lanes), repeated(0, lanes), weight))
