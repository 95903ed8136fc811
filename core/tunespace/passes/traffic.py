"""Rough costs that the passes compare their choices by. The unit is one byte moved to or from memory."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from tunespace.api import Target
from tunespace.kit import ir, ops
from tunespace.kit.ops import Kind, Value

Readers = Mapping[Value, Sequence[Value]]

VECTOR_BYTES = 16
_USUAL_SIZE = 128  # stands for a symbolic dimension, where its range allows


def usual_count(value: Value) -> int:
    """The number of a value's elements, with a usual size for each symbolic dimension."""
    symbols = ops.symbols_in([value.count])
    return int(ops.substituted(value.count, {x.name: min(max(_USUAL_SIZE, x.low), x.high) for x in symbols}))


def bytes_in(value: Value) -> int:
    return usual_count(value) * ir.bytes_of(value.dtype)


def launch_cost(target: Target) -> int:
    """What one more kernel costs: about two microseconds of a GPU's bandwidth, or of a CPU's."""
    return 1 << 22 if target.is_gpu else 1 << 16


def readers_of(values: Sequence[Value]) -> Readers:
    readers = defaultdict[Value, list[Value]](list)
    for value in values:
        for operand in dict.fromkeys(value.inputs):
            readers[operand].append(value)
    return readers


def only_widens(value: Value) -> bool:
    return value.op.name == "cast" and value.dtype == ops.wide_type(value.inputs[0].dtype)


def wants_in_memory(reader: Value, operand: Value) -> bool:
    """Whether `reader` is a product or a serial kernel, which takes `operand` as a tensor and does not compute it.

    A scatter takes only its indices so. A float's last bits depend on the schedule, and must not move an update.
    """
    if reader.op.name == "scatter":
        return operand is reader.inputs[1]
    return reader.op.kind in (Kind.PRODUCT, Kind.OPAQUE)
