"""NVIDIA's CUTLASS templates, as candidates that are checked and timed beside the other families'.

`product` and `convolution` read a GEMM problem, `templates` and `config` give its knobs, and `source`
and `host` write the kernel.
"""

from tunespace.api import Rule, hookimpl
from tunespace_cutlass.rule import Cutlass

TUNESPACE_API = 1
TUNESPACE_LIBRARIES = ("nvidia-cutlass",)


@hookimpl
def tunespace_rules() -> list[Rule]:
    return [Cutlass()]
