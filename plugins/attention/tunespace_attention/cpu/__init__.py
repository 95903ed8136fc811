"""Attention on a CPU: an online softmax over blocks of keys, with both products in register tiles.

`row_lanes` is the kernel for many rows, and `key_lanes` the kernel for a few. `task` holds what they share.
"""

from tunespace_attention.cpu.rule import CpuAttention

__all__ = ["CpuAttention"]
