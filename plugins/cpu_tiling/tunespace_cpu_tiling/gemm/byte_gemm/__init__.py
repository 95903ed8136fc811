"""Exact 8-bit products on AVX2 in three instructions for 32 multiplications, where widening to 16 bits takes four.

`vpmaddubsw` multiplies unsigned bytes by signed ones, and adds each pair in 16 bits. That sum saturates in general, but
never if the unsigned bytes are at most 128. So both operands are made signed, and A gives its magnitudes. For a pair:

    a0 * b0 + a1 * b1 = sign(a0) * (|a0| * b0 + |a1| * b1)          if a0 and a1 have the same sign,
    a0 * b0 + a1 * b1 = sign(a0) * (|a0| * b0 + |a1| * ~b1) - a1    if not, because ~b1 = -b1 - 1.

The `vpmaddwd` that widens the sums also applies `sign(a0)`. A word has two pairs, so B is packed in four variants, and
each word of A says which one it needs. The other terms depend on a row alone or a column alone, and are added once.
"""

from tunespace_cpu_tiling.gemm.byte_gemm.rule import ByteGemm

__all__ = ["ByteGemm"]
