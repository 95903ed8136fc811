"""How many elements a CPU's vector register holds."""

from tunespace.api import Target
from tunespace.kit import ir


def lanes_of(dtype: str, target: Target) -> int:
    """Floats narrower than 32 bits are computed as float32, and so take its room."""
    size = max(ir.bytes_of(dtype), 4 if ir.is_float(dtype) else 1)
    return max(1, target.vector_bits // 8 // size)
