"""Schedules for CPUs: tiles, vectors and threads, sized for the target's own instruction set."""

from tunespace.api import IntrinGroup, Rule, hookimpl
from tunespace_cpu_tiling.conv import DirectConvolution
from tunespace_cpu_tiling.dot_products import GROUPS, DotProductTiling
from tunespace_cpu_tiling.gemm import ByteGemm, PackedGemm, RowDots
from tunespace_cpu_tiling.loops import VectorLoops
from tunespace_cpu_tiling.microkernel import Microkernel
from tunespace_cpu_tiling.nests import FusedNests, RowScans, SlidingWindows
from tunespace_cpu_tiling.quantized import QuantizedDots, QuantizedPanels
from tunespace_cpu_tiling.scatters import RowScatters

TUNESPACE_API = 1


@hookimpl
def tunespace_rules() -> list[Rule]:
    return [
        PackedGemm(),
        RowDots(),
        Microkernel(),
        VectorLoops(),
        DotProductTiling(),
        ByteGemm(),
        FusedNests(),
        SlidingWindows(),
        RowScans(),
        DirectConvolution(),
        RowScatters(),
        QuantizedDots(),
        QuantizedPanels(),
    ]


@hookimpl
def tunespace_intrin_groups() -> list[IntrinGroup]:
    return list(GROUPS)
