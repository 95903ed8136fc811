"""Transposes a tile's 16 by 16 words in vector registers."""

from collections.abc import Sequence

import tvm.tirx.script.builder as T
from tvm import tirx
from tvm.ir import Expr, Var

from tunespace_x86_amx.tiles import ROWS

_QUARTERS = range(0, ROWS, 4)  # where each 128 bits of a vector start

# Each pattern is one x86 shuffle of two vectors, whose words are numbered from 0 to 31.
_WORDS = [[start + half + word for start in _QUARTERS for word in (0, 16, 1, 17)] for half in (0, 2)]
_PAIRS = [[start + half + word for start in _QUARTERS for word in (0, 1, 16, 17)] for half in (0, 2)]
_QUADS = [[start + half + word for start in (0, 8, 16, 24) for word in range(4)] for half in (0, 4)]


def transpose(source: Var, start: Expr | int, result: Var, result_start: Expr | int, result_stride: int) -> None:
    """In TVM's IR builder: transpose the contiguous tile at `source[start]`. Offsets and the stride count words."""
    rows = [T.Bind(tirx.BufferLoad(source, [tirx.Ramp(start + row * ROWS, 1, ROWS)])) for row in range(ROWS)]
    for distance, patterns in ((1, _WORDS), (2, _PAIRS), (4, _QUADS), (8, _QUADS)):
        rows = _exchanged(rows, distance, patterns)
    for index, row in enumerate(rows):
        column = index - index % 4 + (0, 2, 1, 3)[index % 4]  # the first two stages leave each four in this order
        T.buffer_store(result, row, [tirx.Ramp(result_start + column * result_stride, 1, ROWS)])


def _exchanged(rows: Sequence[Expr], distance: int, patterns: Sequence[list[int]]) -> list[Expr]:
    """Shuffle each two rows that lie `distance` apart into two new ones."""
    return [
        T.Bind(tirx.Shuffle([rows[index & ~distance], rows[index | distance]], patterns[bool(index & distance)]))
        for index in range(ROWS)
    ]
