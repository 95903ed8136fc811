"""Kernels for NVIDIA GPUs: `wgmma` for Hopper, and `mma` for Ampere and later, which also does decoding.

Both share the files in `cuda/`. `functions` translates the function's own arithmetic, and `launch` writes the TIRx
around a kernel.
"""

from tunespace_attention.gpu.mma import MmaAttention
from tunespace_attention.gpu.wgmma import WgmmaAttention

__all__ = ["MmaAttention", "WgmmaAttention"]
