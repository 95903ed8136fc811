"""NVIDIA's CUTLASS templates, as candidates that are checked and timed beside the other families'.

`gemm` and `convolution` read a function, `templates` and `choice` give its knobs, and `source` and `host` write it.
"""

from tunespace.api import Rule, hookimpl
from tunespace_cutlass.rule import Cutlass

TUNESPACE_API = 1
TUNESPACE_LIBRARIES = ("nvidia-cutlass",)


@hookimpl
def tunespace_rules() -> list[Rule]:
    return [Cutlass()]
