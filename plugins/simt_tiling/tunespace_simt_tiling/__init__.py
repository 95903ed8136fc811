"""Rules for a GPU's ordinary cores. Limits come from the target: CUDA, OpenCL, Metal or any other."""

from tunespace.api import Rule, hookimpl
from tunespace_simt_tiling.depthwise import Depthwise
from tunespace_simt_tiling.direct import DirectBinding
from tunespace_simt_tiling.gemm import RegisterGemm
from tunespace_simt_tiling.moves import VectorMoves
from tunespace_simt_tiling.scatter import OrderedScatter, OverwriteRows, SortedScatter
from tunespace_simt_tiling.sort import MergeSort
from tunespace_simt_tiling.tiling import SharedTiling

TUNESPACE_API = 1


@hookimpl
def tunespace_rules() -> list[Rule]:
    return [
        SharedTiling(),
        DirectBinding(),
        RegisterGemm(),
        VectorMoves(),
        Depthwise(),
        OrderedScatter(),
        SortedScatter(),
        OverwriteRows(),
        MergeSort(),
    ]
