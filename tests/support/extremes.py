"""8-bit operands that make an inexact instruction show itself."""

import numpy as np


def with_extremes(arguments):
    """Random arguments whose two operands, if they are integers, have half their values at the ends of their range.

    Each operand also starts with a stretch of its lowest value and ends with a stretch of its highest.
    """
    rng = np.random.default_rng(2)
    for values in (operand.reshape(-1) for operand in arguments[:2] if operand.dtype.kind in "iu"):
        limits, stretch = np.iinfo(values.dtype), len(values) // 8 + 1
        chosen = rng.random(len(values)) < 0.5
        values[chosen] = rng.choice([limits.min, limits.max], chosen.sum())
        values[:stretch], values[-stretch:] = limits.min, limits.max
    return arguments
