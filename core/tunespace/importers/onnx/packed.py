"""Integers of fewer than 8 bits, several to a byte. They stay packed, and the graph says how to take them apart."""

from dataclasses import dataclass
from math import prod

from tunespace.kit import ops
from tunespace.kit.ops import Value

FOUR_BIT_TYPES = ("int4", "uint4")


def unpacked(packed: Value, bits: int) -> Value:
    """The fields of `bits` bits in each byte, the lowest first, along the last axis."""
    return packed if bits == 8 else _unpack(packed, bits=bits)


@ops.composite(ops.Kind.MOVEMENT)
def _unpack(packed: Value, *, bits: int) -> Value:
    """As one value it is never computed at export, and its table of shifts becomes part of the kernel's code."""
    fields = ops.shift(ops.unsqueeze(packed, -1), ops.constant(range(0, 8, bits), "uint8"), "right") & (2**bits - 1)
    return ops.reshape(fields, (*packed.shape[:-1], packed.shape[-1] * 8 // bits))


def bytes_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of the bytes that hold a 4-bit tensor. They are flat unless each row starts on a byte of its own."""
    return (*shape[:-1], shape[-1] // 2) if shape and shape[-1] % 2 == 0 else (-(-prod(shape) // 2),)


@dataclass(frozen=True)
class FourBit:
    """An initializer of type int4 or uint4. The graph has no such types, so only some converters can take one."""

    packed: Value
    """Its bytes, in the shape that `bytes_shape` gives."""
    shape: tuple[int, ...]
    dtype: str


def codes_of(x: Value | FourBit) -> Value:
    """A tensor of integers as a value of the graph. Those of 4 bits become 8-bit ones."""
    if isinstance(x, Value):
        return x
    fields = unpacked(x.packed, 4)
    if fields.count != prod(x.shape):
        fields = ops.narrow(fields, 0, 0, prod(x.shape))
    fields = ops.reshape(fields, x.shape)
    return fields if x.dtype == "uint4" else ops.cast(fields ^ 8, "int8") - 8
