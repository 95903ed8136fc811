"""`mma.sync` with `ldmatrix`, from sm_80 on: as intrinsic groups, and as a pipelined kernel."""

from tunespace_tensorcore_wmma.mma.groups import MMA_GROUPS
from tunespace_tensorcore_wmma.mma.rule import PipelinedMma

__all__ = ["MMA_GROUPS", "PipelinedMma"]
