"""The graph passes that every model goes through. They are the plugin `passes`."""

from tunespace.api import GraphPass, hookimpl
from tunespace.passes.folding import FoldBatchNorm, FoldConstants
from tunespace.passes.fusion import Fuse
from tunespace.passes.integers import IntegerProducts
from tunespace.passes.layout import ChannelsLast
from tunespace.passes.merging import MergeProducts
from tunespace.passes.simplify import Simplify
from tunespace.passes.steps import ShareSteps
from tunespace.passes.stretching import StretchGathers

TUNESPACE_API = 1


@hookimpl
def tunespace_graph_passes() -> list[GraphPass]:
    return [
        IntegerProducts(),
        Simplify(),
        FoldBatchNorm(),
        MergeProducts(),
        ChannelsLast(),
        StretchGathers(),
        FoldConstants(),
        ShareSteps(),
        Fuse(),
    ]
