"""The kernel for a few rows. Vectors run along K, and the weights go from their codes straight into the sums."""

from dataclasses import dataclass, replace
from itertools import product
from math import ceil

import tvm.tirx.script.builder as T
from tvm import tirx
from tvm.ir import Expr, Var
from tvm.script.ir_builder import IRBuilder

from tunespace.api import Declined, Lowered
from tunespace.kit import ir
from tunespace_cpu_tiling.building import load_vector, lowered, on_stack, sum_of_lanes, thread_share
from tunespace_cpu_tiling.quantized.activations import stage_rows
from tunespace_cpu_tiling.quantized.decoding import Decoder
from tunespace_cpu_tiling.quantized.strips import StripConfig, store_results

_AHEAD_BYTES = 2048  # how far each stream of codes is fetched ahead; the processor's own fetching stops at each page

# The cost model's figures, in vector instructions.
_SUM_LATENCY = 8  # that can start while one multiply-add waits for the one before it
_PER_LOAD = 1  # of activations
_CHEAP_STREAMS = 4  # of codes. The addresses of each further one take an instruction
_PER_TASK = 400


@dataclass(frozen=True)
class DotsConfig(StripConfig):
    rows: int
    """Rows in the tile of sums."""

    @property
    def row_tiles(self) -> int:
        return ceil(self.problem.gemm.row.extent / self.rows)

    def check(self) -> bool | Declined:
        if self.rows > self.problem.gemm.row.extent:
            return Declined("the tile is larger than the problem")
        for_decoding = 2 + (self.lookup and self.problem.lanes < 16)  # a column's words, and its table or its scale
        if self.columns * (self.rows + for_decoding) + self.rows + 1 > self.target.registers:
            return Declined("the tile does not fit the registers")
        return super().check()

    def cost(self) -> float:
        """Instructions of the busiest core."""
        step = max(self.columns * (self.rows + self.decoding_steps), _SUM_LATENCY) + _PER_LOAD * self.rows
        step += max(0, self.columns - _CHEAP_STREAMS)
        steps = self.row_tiles * self.width / self.columns * self.problem.gemm.depth.extent / self.problem.lanes
        # On average, a thread waits for half of another's last task.
        return (ceil(self.strips / self.target.cores) + 0.5) * (steps * step + _PER_TASK)


def lower_dots(config: DotsConfig) -> Lowered:
    lanes, width = config.problem.lanes, config.width
    with IRBuilder() as builder:
        with T.prim_func(s_tir=True):
            config = replace(config, problem=(problem := config.problem.declared()))
            activations = stage_rows(problem, config.rows)
            with thread_share(config.strips, config.target.cores) as (first_strip, strips):
                decoder = Decoder.of(problem, config.lookup, width)
                sums = T.alloc_buffer((config.rows * width,), "float32")
                with T.serial(strips) as strip:
                    first_column = T.Bind((first_strip + strip) * width)
                    decoder.stage_terms(first_column, width)
                    with T.serial(config.row_tiles) as row_tile:
                        with T.serial(tiles := config.tiles_from(first_column)) as tile:
                            # Memory is quickest for several streams that are far apart, so a tile's columns are too.
                            slots = [tile + j * tiles for j in range(config.columns)]
                            _multiply(config, decoder, activations, sums, row_tile, first_column, slots)
                        with T.serial(config.rows) as row, T.serial(width // lanes) as vector:
                            own_row, slot = row_tile * config.rows + row, vector * lanes
                            with ir.where([own_row < problem.gemm.row.extent]):
                                store_results(problem, sums, row * width + slot, own_row, first_column + slot)
        return lowered(problem.gemm.parameters, builder.get().body, problem.preparations)


def _multiply(
    config: DotsConfig,
    decoder: Decoder,
    activations: Var,
    sums: Var,
    row_tile: Expr,
    first_column: Expr,
    slots: list[Expr],
) -> None:
    """Compute the tile that has the columns `slots` of its strip, and put it into `sums[row, slot]`."""
    problem, chunk, lanes = config.problem, config.problem.chunk, config.problem.lanes
    rows, columns = range(config.rows), range(config.columns)
    registers = on_stack(config.rows * config.columns, f"float32x{lanes}")
    for index in range(config.rows * config.columns):
        T.buffer_store(registers, tirx.Broadcast(tirx.const(0, "float32"), lanes), [index])
    starts = [T.Bind(decoder.start_of(first_column + slot)) for slot in slots]
    with T.serial(problem.chunks) as number:
        for slot in slots:
            decoder.fetch_ahead(first_column + slot, number * chunk.size + _AHEAD_BYTES * 8 // chunk.bits)
        weights = [decoder.weights(start, slot, number) for start, slot in zip(starts, slots, strict=True)]
        in_activations = (row_tile * problem.chunks + number) * (config.rows * chunk.size)
        for place in range(0, chunk.size, lanes):
            factors = [T.Bind(load_vector(activations, in_activations + i * chunk.size + place, lanes)) for i in rows]
            for j in columns:
                weight = next(weights[j])
                for index, factor in enumerate(factors, j * config.rows):
                    T.buffer_store(registers, factor * weight + tirx.BufferLoad(registers, [index]), [index])
    for index, (j, i) in enumerate(product(columns, rows)):
        T.buffer_store(sums, sum_of_lanes(tirx.BufferLoad(registers, [index])), [i * config.width + slots[j]])
