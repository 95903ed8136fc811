"""Contractions as BLAS libraries compute them, written out as TIR: blocking, packing and a tile in registers.

A schedule cannot read a convolution's image in place, transpose in registers, or leave ragged edges unpadded.
"""

from tunespace_cpu_tiling.gemm.byte_gemm import ByteGemm
from tunespace_cpu_tiling.gemm.dots import RowDots
from tunespace_cpu_tiling.gemm.rule import PackedGemm

__all__ = ["ByteGemm", "PackedGemm", "RowDots"]
