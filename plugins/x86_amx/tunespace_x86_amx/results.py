"""Takes a block of finished sums from the tiles, through the epilogue, to the output."""

from math import ceil

import tvm.tirx.script.builder as T
from tvm import tirx
from tvm.ir import Expr

from tunespace import kit
from tunespace_x86_amx import tiles
from tunespace_x86_amx.config import BLOCK_WORDS, AmxConfig
from tunespace_x86_amx.problem import PANEL_LINES
from tunespace_x86_amx.tiles import ROW_BYTES, ROWS, TILE_WORDS, WORD_BYTES
from tunespace_x86_amx.transposition import transpose

_NOTHING = -1


class Results:
    """A thread's last finished block. Its rows leave while the tiles work on the next, so that both units stay busy."""

    def __init__(self, config: AmxConfig) -> None:
        self._config = config
        self._sums = tiles.scratch(BLOCK_WORDS)
        self._turned = tiles.scratch(BLOCK_WORDS) if config.b.is_left else None
        # Where the block lies in the output: its batch, its first row and its first column.
        self._corner = [T.alloc_buffer((1,), "int32", scope="local") for _ in range(3)]
        self.forget()

    def forget(self) -> None:
        """Note that no block is left to write."""
        self._move_to(*[tirx.const(_NOTHING, "int32")] * len(self._corner))

    def take(self, batch: Expr, first_row: Expr, first_column: Expr) -> None:
        """Take the sums out of the tiles. The block before must have been written."""
        rows, columns = (len(role.side.tile_lines) for role in (self._config.a, self._config.b))
        places = [(i, j, (i * PANEL_LINES + j) * ROWS) for i in range(rows) for j in range(columns)]
        if self._turned is None:
            for i, j, start in places:
                tiles.store(tiles.SUMS[i][j], tiles.address(self._sums, start), PANEL_LINES * WORD_BYTES)
        else:
            for i, j, _ in places:
                tiles.store(tiles.SUMS[j][i], tiles.address(self._turned, (i * 2 + j) * TILE_WORDS), ROW_BYTES)
            with T.grid(rows, columns) as (i, j):
                transpose(self._turned, (i * 2 + j) * TILE_WORDS, self._sums, (i * PANEL_LINES + j) * ROWS, PANEL_LINES)
        self._move_to(batch, first_row, first_column)

    def write(self, turn: Expr | int = 0, turns: int = 1) -> None:
        """Finish and store a share of the block's rows, if there is a block. `turns` shares make up the whole."""
        problem, gemm = self._config.problem, self._config.problem.gemm
        share = ceil(problem.a.width / turns)
        batch, first_row, first_column = (T.Bind(tirx.BufferLoad(index, [0])) for index in self._corner)
        with T.If(tirx.NE(batch, _NOTHING)), T.Then(), T.serial(share) as offset:
            row = turn * share + offset
            with T.If(row < problem.a.width), T.Then(), T.vectorized(problem.b.width) as column:
                at = kit.coordinates(gemm.batch, batch) | kit.coordinates(gemm.m, first_row + row)
                total = tirx.reinterpret(problem.sum_type, tirx.BufferLoad(self._sums, [row * PANEL_LINES + column]))
                gemm.store(at | kit.coordinates(gemm.n, first_column + column), total.astype(gemm.sum_type))

    def _move_to(self, *corner: Expr) -> None:
        for index, value in zip(self._corner, corner, strict=True):
            T.buffer_store(index, value, [0])
