"""Bounds of an integer tensor's elements that follow from how it was made, as a mask's do."""

import numpy as np

from tunespace.kit.ops.values import CONSTANT, Value, known

_DEEPEST = 12  # steps back, so that the time stays constant
_KEEP_THEIR_ELEMENTS = ("cast", "reshape", "transpose", "broadcast_to", "strided_slice", "concatenate")


def highest_if_unsigned(x: Value, depth: int = _DEEPEST) -> int | None:
    """A bound from above for the elements, if they are integers that are known never to be negative."""
    if x.is_float or x.dtype == "bool":
        return None
    limits = np.iinfo(x.dtype)
    by_type = int(limits.max) if limits.min == 0 else None
    found = _from_operands(x, depth - 1) if depth else None
    return by_type if found is None or found > limits.max else found


def _from_operands(x: Value, depth: int) -> int | None:
    if x.op is CONSTANT:
        contents = known(x)
        return None if contents is None or contents.min(initial=0) < 0 else int(contents.max(initial=0))
    if x.op.name not in ("and", "right_shift", *_KEEP_THEIR_ELEMENTS):
        return None
    bounds = [highest_if_unsigned(operand, depth) for operand in x.inputs]
    found = [bound for bound in bounds if bound is not None]
    if x.op.name == "and":
        return min(found, default=None)
    if len(found) < len(bounds):
        return None
    if x.op.name == "right_shift":
        counts = known(x.inputs[1])
        return found[0] >> (0 if counts is None else int(counts.min()))
    return max(found)
