"""Stable sorts of rows, by merging. Blocks sort tiles in shared memory, and further launches merge a long row's."""

from tunespace_simt_tiling.sort.rule import MergeSort

__all__ = ["MergeSort"]
