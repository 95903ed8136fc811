"""The loops of one config, as a TIR function."""

from dataclasses import dataclass
from itertools import product

import tvm
import tvm.tirx.script.builder as T
from tvm import tirx
from tvm.ir import Expr, Var
from tvm.script.ir_builder import IRBuilder

from tunespace.api import Lowered
from tunespace.kit import RunTimeSize, ir, largest, smallest
from tunespace_cpu_tiling.building import flat
from tunespace_cpu_tiling.gemm.config import GemmConfig
from tunespace_cpu_tiling.gemm.copies import pack_b, stage_a, sum_excess
from tunespace_cpu_tiling.gemm.prepared import Lookahead, preparation_of
from tunespace_cpu_tiling.gemm.problem import offset_of

_UNROLL = 4  # steps of K in one turn of the innermost loop


def lower_gemm(config: GemmConfig) -> Lowered:
    problem, n = config.problem, config.problem.extents[2]
    if n < (config.width if config.is_prepared else config.columns):
        raise ValueError("the last block would start before B does")
    preparation = preparation_of(config) if config.is_prepared else None
    with IRBuilder() as builder:
        with T.prim_func(s_tir=True):
            a = stage_a(problem)
            b = flat(preparation.buffer if preparation else problem.gemm.b.buffer)
            with (T.parallel if config.tasks != 1 else T.serial)(config.tasks) as task:
                split, block = task // (config.tasks // config.splits), task % (config.tasks // config.splits)
                # The last block moves left to end at the edge. It writes some results again, with the same values.
                last_n = (config.all_panels - config.panels) * config.width if preparation else n - config.columns
                first_n = T.Bind(tirx.min(block % config.column_blocks * config.columns, last_n))
                packs_now = config.pack and not preparation
                source = T.alloc_buffer((largest(config.depth) * config.columns,), problem.dtype) if packs_now else b
                sums = T.alloc_buffer((largest(config.waiting_sums),), problem.dtype)
                excess = T.alloc_buffer((config.columns,), "int32") if problem.words and problem.words.flips_a else None
                with T.serial(config.depth_blocks) as step:
                    here = _Block(config, a, source, excess, sums, block // config.column_blocks, step, first_n)
                    if packs_now:
                        pack_b(config, source, here.stack, step * config.depth, first_n)
                    if excess is not None:
                        sum_excess(config, source, here.packed_row, excess)
                    here.all_tiles(split)
        parameters = preparation.among(problem.gemm.parameters) if preparation else problem.gemm.parameters
        main = ir.main_function(parameters, builder.get().body)
    return Lowered(tvm.IRModule({"main": main}), preparations=(preparation,) if preparation else ())


@dataclass(frozen=True)
class _Block:
    """One block of B, at work on a task's rows."""

    config: GemmConfig
    a: Var
    b: Var
    """B itself, the task's packed copy of this block, or the whole of the prepared B."""
    excess: Var | None
    sums: Var
    stack: Expr
    step: Expr
    first_n: Expr

    def packed_row(self, panel: Expr, k: Expr) -> Expr:
        """Where one step of one of this block's panels lies in a packed B."""
        config = self.config
        if not config.is_prepared:
            return (panel * config.depth + k) * config.width
        number = self.stack * config.all_panels + tirx.truncdiv(self.first_n, config.width) + panel
        return (number * config.problem.extents[3] + self.step * config.depth + k) * config.width

    def _first_column(self, panel: Expr) -> Expr:
        column, config = self.first_n + panel * self.config.width, self.config
        return tirx.min(column, config.problem.extents[2] - config.width) if config.is_prepared else column

    def _lookahead(self, tile: Expr, panel: Expr) -> Lookahead:
        """A tile's share of the panel that takes this one's place in the next block, or in the next task."""
        config, k = self.config, self.config.problem.extents[3]
        is_last = tirx.EQ(self.step, config.depth_blocks - 1)
        pace = -(-config.width // smallest(config.tiles_per_task))
        following = self.packed_row(panel, config.depth + is_last.astype("int32") * (config.panels - 1) * k)
        return Lookahead(self.b, T.Bind(following + tile * (config.depth * pace)), pace)

    def all_tiles(self, split: Expr) -> None:
        """Compute a task's share of the rows. The last tile of all may be lower than the others."""
        config, m = self.config, self.config.problem.extents[1]
        first_tile, rows = split * config.tiles_per_task, config.rows
        if isinstance(m, RunTimeSize):  # the last tile has the full height or half of it, and may reach past the end
            last_rows = rows // 2
            whole = (m + rows - 1 - last_rows) // rows
            has_last = tirx.all(tirx.LT(whole * rows, m), tirx.EQ(split, whole // config.tiles_per_task))
        else:
            (whole, last_rows), has_last = divmod(m, rows), tirx.EQ(split, config.splits - 1)
        with T.serial(tirx.min(config.tiles_per_task, whole - first_tile)) as tile:
            self.tiles(tile, (first_tile + tile) * rows, rows)
        if last_rows:
            with T.If(has_last), T.Then():
                last = ir.expression_of(whole)
                self.tiles(last - first_tile, last * rows, last_rows)

    def tiles(self, tile: Expr, first_m: Expr, rows: int) -> None:
        """Compute a row of tiles: `rows` rows of A times each panel of the block."""
        config, problem, lanes = self.config, self.config.problem, self.config.lanes
        base = problem.start_of(problem.a_layout, self.stack)
        own, real_rows, m = [first_m + i for i in range(rows)], ir.expression_of(rows), problem.extents[1]
        if isinstance(m, RunTimeSize):  # rows past the end repeat the last, and are not stored
            own, real_rows = [tirx.min(row, m - 1) for row in own], tirx.min(rows, m - first_m)
        starts = [T.Bind(base + offset_of(problem.gemm.m, problem.a_layout, row)) for row in own]
        places = list(product(range(rows), range(config.vectors)))
        with T.serial(config.panels) as panel:
            kept = (tile * config.panels + panel) * config.rows * config.width if config.depth_blocks > 1 else 0
            slots = [[tirx.Ramp(kept + i * config.width + j * lanes, 1, lanes)] for i, j in places]
            registers = T.alloc_buffer((len(places),), f"{problem.dtype}x{lanes}", scope="local")
            for index, (_, j) in enumerate(places):
                initial = tirx.Broadcast(tirx.const(0, problem.dtype), lanes)
                if self.excess is not None:
                    initial -= tirx.BufferLoad(self.excess, [tirx.Ramp(panel * config.width + j * lanes, 1, lanes)])
                T.buffer_store(registers, initial, [index])
            self._multiply(registers, starts, panel, self._lookahead(tile, panel) if config.is_prepared else None)
            if config.depth_blocks > 1:
                with T.If(self.step > 0), T.Then():
                    for index, slot in enumerate(slots):
                        earlier = tirx.BufferLoad(self.sums, slot)
                        T.buffer_store(registers, tirx.BufferLoad(registers, [index]) + earlier, [index])
            for index, slot in enumerate(slots):
                T.buffer_store(self.sums, tirx.BufferLoad(registers, [index]), slot)
            with (
                T.If(tirx.EQ(self.step, config.depth_blocks - 1)),
                T.Then(),
                T.serial(real_rows) as row,
                T.vectorized(config.width) as column,
            ):
                total = tirx.BufferLoad(self.sums, [kept + row * config.width + column])
                problem.store(total, self.stack, first_m + row, self._first_column(panel) + column)

    def _multiply(self, registers: Var, starts: list[Expr], panel: Expr, lookahead: Lookahead | None) -> None:
        config, problem, lanes = self.config, self.config.problem, self.config.lanes
        run = min(problem.run, config.depth)
        with T.serial(config.depth // run) as piece:
            first_k = self.step * config.depth + piece * run
            in_a = T.Bind(offset_of(problem.k, problem.a_layout, first_k))
            if not config.pack:
                b_stride = problem.k_strides[1]
                start = problem.start_of(problem.b_layout, self.stack)
                row = start + offset_of(problem.k, problem.b_layout, first_k)
                in_b = T.Bind(row + (self.first_n + panel * config.width))
            else:
                in_b, b_stride = self.packed_row(panel, piece * run), config.width

            def one_step(k: Expr) -> None:
                at = [tirx.Ramp(in_b + k * b_stride + j * lanes, 1, lanes) for j in range(config.vectors)]
                vectors = [T.Bind(tirx.BufferLoad(self.b, [index])) for index in at]
                for i, start in enumerate(starts):
                    value = problem.step_of_a(self.a, start + in_a + k * problem.k_strides[0])
                    repeated = T.Bind(tirx.Broadcast(value, lanes))
                    for index, vector in enumerate(vectors, i * config.vectors):
                        total = problem.multiply_add(repeated, vector, tirx.BufferLoad(registers, [index]))
                        T.buffer_store(registers, total, [index])

            # LLVM would reorder the integer additions of several steps, and run out of registers for the products.
            unroll = 1 if problem.per_step == 2 else _UNROLL
            with T.serial(run // unroll) as group:
                if lookahead is not None:
                    lookahead.ask(piece * run + group * unroll, unroll)
                for k in range(unroll):
                    one_step(group * unroll + k)
            if isinstance(left := run % unroll, RunTimeSize):
                with T.serial(run - left, run) as k:
                    one_step(k)
            else:
                for k in range(left):
                    one_step(ir.expression_of(run - left + k))
