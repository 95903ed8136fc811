"""The loops of one blocking, as a TIR function."""

from dataclasses import dataclass
from itertools import product

import tvm.tirx.script.builder as T
from tvm import tirx
from tvm.ir import Expr, Var
from tvm.script.ir_builder import IRBuilder

from tunespace.api import ir
from tunespace_cpu_tiling.gemm.blocking import Blocking
from tunespace_cpu_tiling.gemm.copies import flat, pack_b, stage_a
from tunespace_cpu_tiling.gemm.problem import Problem, coordinates, offset_of

_UNROLL = 4


def gemm_function(blocking: Blocking, parameters: list[Var]) -> tirx.PrimFunc:
    problem, (_, m, n, _) = blocking.problem, blocking.problem.extents
    with IRBuilder() as builder:
        with T.prim_func(s_tir=True):
            a, b = stage_a(problem), flat(problem.con.b.buffer) if problem.con.b.dtype == problem.dtype else None
            with (T.parallel if blocking.tasks > 1 else T.serial)(blocking.tasks) as task:
                split, block = task // (blocking.tasks // blocking.splits), task % (blocking.tasks // blocking.splits)
                # The last block moves left to end at the edge. It writes some results again, with the same values.
                first_n = T.Bind(tirx.min(block % blocking.column_blocks * blocking.columns, n - blocking.columns))
                packed = T.alloc_buffer((blocking.depth * blocking.columns,), problem.dtype) if blocking.pack else None
                sums = T.alloc_buffer((blocking.waiting_sums,), problem.dtype)
                with T.serial(blocking.depth_blocks) as step:
                    here = _Block(blocking, a, b, packed, sums, block // blocking.column_blocks, step, first_n)
                    if packed is not None:
                        pack_b(blocking, packed, here.stack, step * blocking.depth, first_n)
                    first_tile = split * blocking.tiles_per_task
                    with T.serial(tirx.min(blocking.tiles_per_task, m // blocking.rows - first_tile)) as tile:
                        here.tiles(tile, (first_tile + tile) * blocking.rows, blocking.rows)
                    if m % blocking.rows:
                        with T.If(tirx.EQ(split, blocking.splits - 1)), T.Then():
                            last = tirx.const(m // blocking.rows, "int32")
                            here.tiles(last - first_tile, last * blocking.rows, m % blocking.rows)
        return ir.main_function(parameters, builder.get().body)


def store_result(problem: Problem, total: Expr, stack: Expr, row: Expr, column: Expr) -> None:
    values = coordinates(problem.stack, stack) | coordinates(problem.con.m, row) | {problem.n.var: column}
    values[problem.fused.total] = total
    value, *indices = ir.substitute_cast([problem.fused.epilogue, *problem.con.c.indices], values)
    T.buffer_store(problem.con.c.buffer, value, indices)


@dataclass(frozen=True)
class _Block:
    """One block of B, at work on a task's rows."""

    blocking: Blocking
    a: Var
    b: Var | None
    packed: Var | None
    sums: Var
    stack: Expr
    step: Expr
    first_n: Expr

    def tiles(self, tile: Expr, first_m: Expr, rows: int) -> None:
        """A row of tiles: the same rows of A, by each panel."""
        blocking, problem, lanes = self.blocking, self.blocking.problem, self.blocking.lanes
        base = problem.a_offset + offset_of(problem.stack, problem.a_strides, self.stack)
        starts = [T.Bind(base + offset_of(problem.con.m, problem.a_strides, first_m + i)) for i in range(rows)]
        places = list(product(range(rows), range(blocking.vectors)))
        with T.serial(blocking.panels) as panel:
            kept = (tile * blocking.panels + panel) * blocking.rows * blocking.width if blocking.depth_blocks > 1 else 0
            slots = [[tirx.Ramp(kept + i * blocking.width + j * lanes, 1, lanes)] for i, j in places]
            registers = T.alloc_buffer((len(places),), f"{problem.dtype}x{lanes}", scope="local")
            for index in range(len(places)):
                T.buffer_store(registers, tirx.Broadcast(tirx.const(0, problem.dtype), lanes), [index])
            self._multiply(registers, starts, panel)
            if blocking.depth_blocks > 1:
                with T.If(self.step > 0), T.Then():
                    for index, slot in enumerate(slots):
                        earlier = tirx.BufferLoad(self.sums, slot)
                        T.buffer_store(registers, tirx.BufferLoad(registers, [index]) + earlier, [index])
            for index, slot in enumerate(slots):
                T.buffer_store(self.sums, tirx.BufferLoad(registers, [index]), slot)
            with (
                T.If(tirx.EQ(self.step, blocking.depth_blocks - 1)),
                T.Then(),
                T.serial(rows) as row,
                T.vectorized(blocking.width) as column,
            ):
                total = tirx.BufferLoad(self.sums, [kept + row * blocking.width + column])
                store_result(problem, total, self.stack, first_m + row, self.first_n + panel * blocking.width + column)

    def _multiply(self, registers: Var, starts: list[Expr], panel: Expr) -> None:
        blocking, problem, lanes = self.blocking, self.blocking.problem, self.blocking.lanes
        run = min(problem.run, blocking.depth)
        with T.serial(blocking.depth // run) as piece:
            first_k = self.step * blocking.depth + piece * run
            in_a = T.Bind(offset_of(problem.con.k, problem.a_strides, first_k))
            if self.packed is None:
                b, b_stride = self.b, problem.k_stride(problem.b_strides)
                in_b = T.Bind(self._in_b(first_k, self.first_n + panel * blocking.width))
            else:
                b, b_stride = self.packed, blocking.width
                in_b = (panel * blocking.depth + piece * run) * blocking.width

            def one_step(k: Expr) -> None:
                at = [tirx.Ramp(in_b + k * b_stride + j * lanes, 1, lanes) for j in range(blocking.vectors)]
                vectors = [T.Bind(tirx.BufferLoad(b, [x])) for x in at]
                for i, start in enumerate(starts):
                    value = tirx.BufferLoad(self.a, [start + in_a + k * problem.k_stride(problem.a_strides)])
                    repeated = T.Bind(tirx.Broadcast(value, lanes))
                    for index, vector in enumerate(vectors, i * blocking.vectors):
                        T.buffer_store(registers, repeated * vector + tirx.BufferLoad(registers, [index]), [index])

            with T.serial(run // _UNROLL) as group:
                for k in range(_UNROLL):
                    one_step(group * _UNROLL + k)
            for k in range(run - run % _UNROLL, run):
                one_step(tirx.const(k, "int32"))

    def _in_b(self, k: Expr, column: Expr) -> Expr:
        problem = self.blocking.problem
        strides = problem.b_strides
        return (
            problem.b_offset
            + offset_of(problem.stack, strides, self.stack)
            + offset_of(problem.con.k, strides, k)
            + column
        )
