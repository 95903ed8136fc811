"""A CPU's vector register file."""

from tunespace.api import Target, ir


def lanes_of(dtype: str, target: Target) -> int:
    """Elements in one vector register. Floats narrower than 32 bits are computed as float32."""
    size = max(ir.bytes_of(dtype), 4 if ir.is_float(dtype) else 1)
    return max(1, target.vector_bits // 8 // size)


def register_count(target: Target) -> int:
    return 16 if target.attributes.get("mtriple", "").startswith("x86") and target.vector_bits < 512 else 32
