"""Products of float activations with a weight that is decoded from codes of 4 or 8 bits.

Both kernels read a column's codes in order along K, so they share one copy of a weight. `dots.py` decodes in registers,
for a few rows. `panels.py` decodes a small block into the L1 cache, and multiplies many rows by it.
"""

from tunespace_cpu_tiling.quantized.rules import QuantizedDots, QuantizedPanels

__all__ = ["QuantizedDots", "QuantizedPanels"]
