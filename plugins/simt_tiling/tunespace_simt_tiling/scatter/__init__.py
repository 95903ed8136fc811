"""Scatters whose updates are applied in their order, so that every run gives the same bits as a serial loop."""

from tunespace_simt_tiling.scatter.overwrite import OverwriteRows
from tunespace_simt_tiling.scatter.owned import OrderedScatter
from tunespace_simt_tiling.scatter.sorted import SortedScatter

__all__ = ["OrderedScatter", "OverwriteRows", "SortedScatter"]
