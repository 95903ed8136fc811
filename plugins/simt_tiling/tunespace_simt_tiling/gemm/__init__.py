"""A float32 product written out as TIR: double-buffered shared memory, 128-bit accesses, and a tile in registers."""

from tunespace_simt_tiling.gemm.rule import RegisterGemm

__all__ = ["RegisterGemm"]
