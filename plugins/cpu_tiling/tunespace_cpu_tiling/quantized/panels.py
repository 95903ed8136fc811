"""The kernel for many rows. Vectors run along M, and each weight is broadcast from a small decoded *panel*.

A weight can be broadcast from anywhere, so a panel keeps the order that decoding gives, and nothing of the size of the
weight is ever transposed. The activations and the results are transposed instead.
"""

from dataclasses import dataclass, replace
from functools import reduce
from math import ceil
from operator import add

import tvm.tirx.script.builder as T
from tvm import tirx
from tvm.ir import Expr, Var
from tvm.script.ir_builder import IRBuilder

from tunespace.api import Declined, Lowered
from tunespace.kit import ir
from tunespace_cpu_tiling.building import (
    LINE_BYTES,
    Index,
    load_vector,
    lowered,
    on_stack,
    prefetch,
    repeated,
    thread_share,
    transposed,
)
from tunespace_cpu_tiling.quantized.activations import stage_transposed
from tunespace_cpu_tiling.quantized.decoding import Decoder
from tunespace_cpu_tiling.quantized.strips import StripConfig, store_results

_UNROLL = 4  # steps of K in one turn of the innermost loop
_L1_BYTES, _L2_BYTES = 16 << 10, 512 << 10  # what a panel, and what all of a task's other data, can count on keeping

# The cost model's figures, in vector instructions unless they say otherwise.
_SUMS_IN_FLIGHT = 8
_PER_BROADCAST, _PER_LOAD = 0.3, 0.4  # of a weight, and of a vector of activations
_PER_FETCH = 6  # of a vector of activations from beyond the L2 cache, which each strip does once
_PER_TILE = 40
_PAST_CACHE = 1.15  # the slowdown when either cache is too small


@dataclass(frozen=True)
class PanelsConfig(StripConfig):
    vectors: int
    """The height of the tile of sums, in vector registers."""
    run: int
    """How many places along K a vector has for each of its rows. With more, fewer rows fill the same tile."""
    depth: int
    """Steps of K in a panel. The last may have fewer."""
    tiles: int
    """How many tiles of rows a task has. They share each decoded panel."""

    @property
    def rows(self) -> int:
        return self.vectors * self.rows_per_vector

    @property
    def rows_per_vector(self) -> int:
        return self.problem.lanes // self.run

    @property
    def height(self) -> int:
        """How many sums a column of the tile has. Each row has `run` of them, which are added at the end."""
        return self.vectors * self.problem.lanes

    @property
    def row_tiles(self) -> int:
        return ceil(self.problem.gemm.row.extent / self.rows)

    @property
    def tasks(self) -> int:
        return ceil(self.row_tiles / self.tiles) * self.strips

    def check(self) -> bool | Declined:
        if self.vectors * (self.columns + 1) + 1 > self.target.registers:
            return Declined("the tile does not fit the registers")
        if self.rows - self.rows_per_vector >= self.problem.gemm.row.extent or self.tiles > self.row_tiles:
            return Declined("the block is larger than the problem")
        return super().check()

    def cost(self) -> float:
        """Instructions of the busiest core."""
        k, sums = self.problem.gemm.depth.extent, self.vectors * self.columns
        step = max(sums, _SUMS_IN_FLIGHT) + _PER_BROADCAST * self.columns + _PER_LOAD * self.vectors
        tile = k / self.run * step + ceil(k / self.depth) * (_PER_TILE + 2 * sums)
        decoding = self.columns * k / self.problem.lanes * (self.decoding_steps + 1)
        fetching = self.tiles * self.vectors * k / self.run * _PER_FETCH
        task = self.width / self.columns * (self.tiles * tile + decoding) + fetching
        held = 4 * self.tiles * (2 * self.rows * self.depth + self.height * self.width) + self.term_bytes
        if 4 * self.depth * self.columns > _L1_BYTES or held > _L2_BYTES:
            task *= _PAST_CACHE
        # On average, a thread waits for a part of another's last task.
        return (ceil(self.tasks / self.target.cores) + 0.25) * task


def lower_panels(config: PanelsConfig) -> Lowered:
    width = config.width
    with IRBuilder() as builder:
        with T.prim_func(s_tir=True):
            config = replace(config, problem=(problem := config.problem.declared()))
            activations = stage_transposed(problem, config.rows, config.run)
            with thread_share(config.tasks, config.target.cores) as (first_task, tasks):
                decoder = Decoder.of(problem, config.lookup, width)
                panel = T.alloc_buffer((config.depth * config.columns,), "float32")
                sums = T.alloc_buffer((config.tiles * width * config.height,), "float32")
                with T.serial(tasks) as number:
                    first_tile = T.Bind((first_task + number) // config.strips * config.tiles)
                    first_column = T.Bind((first_task + number) % config.strips * width)
                    _Task(config, decoder, activations, panel, sums, first_tile, first_column).write()
        return lowered(problem.gemm.parameters, builder.get().body, problem.preparations)


@dataclass(frozen=True)
class _Task:
    """Some tiles of rows, times one strip of columns."""

    config: PanelsConfig
    decoder: Decoder
    activations: Var
    panel: Var
    """Decoded weights, as `[vector of K, column, lane]`."""
    sums: Var
    """The sums so far, as `[tile of rows, column, row, place in a run]`."""
    first_tile: Expr
    first_column: Expr

    def write(self) -> None:
        config, k, lanes = self.config, self.config.problem.gemm.depth.extent, self.config.problem.lanes
        row_tiles = T.Bind(tirx.min(config.tiles, config.row_tiles - self.first_tile))
        self.decoder.stage_terms(self.first_column, config.width)
        with T.serial(row_tiles * (config.width * config.vectors)) as vector:
            zeros = tirx.Broadcast(tirx.const(0, "float32"), lanes)
            T.buffer_store(self.sums, zeros, [tirx.Ramp(vector * lanes, 1, lanes)])
        with T.serial(ceil(k / config.depth)) as block, T.serial(config.tiles_from(self.first_column)) as column_tile:
            first, slot = block * config.depth, column_tile * config.columns
            depth = T.Bind(tirx.min(config.depth, k - first)) if k % config.depth else config.depth
            self._decode(slot, first, depth)
            with T.serial(row_tiles) as tile:
                self._multiply(tile, column_tile, first, depth)
        with T.serial(row_tiles) as tile:
            self._finish(tile)

    def _decode(self, slot: Expr, first: Expr, depth: Index) -> None:
        config, chunk, lanes = self.config, self.config.problem.chunk, self.config.problem.lanes
        with T.serial(config.columns) as j:
            start = T.Bind(self.decoder.start_of(self.first_column + slot + j))
            with T.serial(depth // chunk.size) as number:
                for vector, weights in enumerate(self.decoder.weights(start, slot + j, first // chunk.size + number)):
                    place = ((number * chunk.vectors + vector) * config.columns + j) * lanes
                    T.buffer_store(self.panel, weights, [tirx.Ramp(place, 1, lanes)])

    def _multiply(self, tile: Expr, column_tile: Expr, first: Expr, depth: Index) -> None:
        """Add the product of one tile's rows and the panel to their sums."""
        config, lanes, k = self.config, self.config.problem.lanes, self.config.problem.gemm.depth.extent
        in_activations = T.Bind(((self.first_tile + tile) * k + first) * config.rows)
        registers = on_stack(count := config.columns * config.vectors, f"float32x{lanes}")
        for index in range(count):
            T.buffer_store(registers, tirx.Broadcast(tirx.const(0, "float32"), lanes), [index])
        with T.serial(depth // lanes) as turn:
            self._fetch_ahead(column_tile, first, in_activations, turn)
            with T.serial(lanes // (unrolled := min(lanes, _UNROLL * config.run))) as part:
                for place in (part * unrolled + step for step in range(0, unrolled, config.run)):
                    start = in_activations + (turn * lanes + place) * config.rows
                    self._step(registers, start, turn * (config.columns * lanes) + place)
        in_sums = (tile * config.width + column_tile * config.columns) * config.height
        for index in range(count):
            place = [tirx.Ramp(in_sums + index * lanes, 1, lanes)]
            T.buffer_store(self.sums, tirx.BufferLoad(self.sums, place) + tirx.BufferLoad(registers, [index]), place)

    def _step(self, registers: Var, in_activations: Expr, in_panel: Expr) -> None:
        config, lanes = self.config, self.config.problem.lanes
        starts = range(0, config.height, lanes)
        factors = [T.Bind(load_vector(self.activations, in_activations + start, lanes)) for start in starts]
        for j in range(config.columns):
            weights = T.Bind(repeated(load_vector(self.panel, in_panel + j * lanes, config.run), lanes))
            for index, factor in enumerate(factors, j * config.vectors):
                T.buffer_store(registers, factor * weights + tirx.BufferLoad(registers, [index]), [index])

    def _fetch_ahead(self, column_tile: Expr, first: Expr, in_activations: Expr, turn: Expr) -> None:
        """Ask for one turn's share of the next panel's codes, and of the rows' next block of activations."""
        config, chunk, lanes = self.config, self.config.problem.chunk, self.config.problem.lanes
        turns, codes_per_line, floats_per_line = config.depth // lanes, LINE_BYTES * 8 // chunk.bits, LINE_BYTES // 4
        lines = ceil(config.depth / codes_per_line)  # of one column
        for line in range(pace := ceil(config.columns * lines / turns)):
            number, following = turn * pace + line, self.first_column + (column_tile + 1) * config.columns
            self.decoder.fetch_ahead(following + number // lines, first + number % lines * codes_per_line)
        pace = ceil(lanes * config.rows / floats_per_line / (config.width // config.columns))
        for line in range(pace):
            ahead = config.depth * config.rows + ((column_tile * turns + turn) * pace + line) * floats_per_line
            prefetch(self.activations, in_activations + ahead)

    def _finish(self, tile: Expr) -> None:
        """Transpose a tile's sums, square by square, and store the results."""
        config, problem, lanes = self.config, self.config.problem, self.config.problem.lanes
        with T.serial(config.vectors) as vector, T.serial(config.width // lanes) as across:
            corner = (tile * config.width + across * lanes) * config.height + vector * lanes
            parts = transposed([load_vector(self.sums, corner + j * config.height, lanes) for j in range(lanes)])
            totals = on_stack(config.rows_per_vector * lanes, "float32")
            for i in range(config.rows_per_vector):
                total = reduce(add, parts[i * config.run : (i + 1) * config.run])
                T.buffer_store(totals, total, [tirx.Ramp(i * lanes, 1, lanes)])
            with T.serial(config.rows_per_vector) as i:
                row = (self.first_tile + tile) * config.rows + vector * config.rows_per_vector + i
                with ir.where([row < problem.gemm.row.extent]):
                    store_results(problem, totals, i * lanes, row, self.first_column + across * lanes)
