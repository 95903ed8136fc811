"""Products whose speed is that of reading their weights: quantised ones at any size, and 16-bit ones with few rows.

`problem` says which functions are taken, `decoding` how codes become weights, and `tiles` how the work is cut up.
`source` writes the CUDA around the kernels of `few_rows`, `batch` and `wgmma`; `pieces` has what the first two share.
"""

from tunespace.api import Rule, hookimpl
from tunespace_quantized.batch import QuantizedBatch
from tunespace_quantized.few_rows import QuantizedGemv, QuantizedMma
from tunespace_quantized.wgmma import QuantizedWgmma

TUNESPACE_API = 1


@hookimpl
def tunespace_rules() -> list[Rule]:
    return [QuantizedMma(), QuantizedBatch(), QuantizedWgmma(), QuantizedGemv()]
