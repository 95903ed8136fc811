"""The launch of one tiling, as a TIR function."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from math import ceil, prod

import tvm.tirx.script.builder as T
from tvm import tirx
from tvm.ir import Expr, Var
from tvm.script.ir_builder import IRBuilder

from tunespace.api import Axis, FusedContraction, Operand, coordinates, ir
from tunespace_simt_tiling.gemm.tiling import LANES, WARP_COLUMNS, WARP_ROWS, Tiling

_ZERO = tirx.const(0, "float32")


def gemm_function(fused: FusedContraction, tiling: Tiling, parameters: list[Var]) -> tirx.PrimFunc:
    con, (batch, down, across) = tiling.con, tiling.grid
    with IRBuilder() as builder:
        with (
            T.prim_func(s_tir=True),
            T.thread_binding(batch * down * across, thread="blockIdx.x") as block,
            T.thread_binding(tiling.threads, thread="threadIdx.x") as thread,
        ):
            stack = coordinates(con.batch, block // (down * across))
            warp, lane = thread // (WARP_ROWS * WARP_COLUMNS), thread % (WARP_ROWS * WARP_COLUMNS)
            warps_across = tiling.columns // tiling.thread_columns // WARP_COLUMNS
            y = warp // warps_across * WARP_ROWS + lane // WARP_COLUMNS
            x = warp % warps_across * WARP_COLUMNS + lane % WARP_COLUMNS
            m = _Span(con.m, block // across % down * tiling.rows, tiling.rows, tiling.thread_rows, y)
            n = _Span(con.n, block % across * tiling.columns, tiling.columns, tiling.thread_columns, x)
            sides = _Side(tiling, con.a, m, stack, thread), _Side(tiling, con.b, n, stack, thread)
            _write(fused, tiling, _sums(tiling, *sides), stack, m, n)
        return ir.main_function(parameters, builder.get().body)


@dataclass(frozen=True)
class _Span:
    """A block's part of M or N. A thread's part of that is in evenly spread vectors, so neighbours share no bank."""

    axes: tuple[Axis, ...]
    first: Expr
    size: int
    owned: int
    place: Expr

    def offset(self, vector: Expr) -> Expr:
        return vector * (self.size // (self.owned // LANES)) + self.place * LANES

    def holds(self, offset: Expr) -> list[Expr]:
        extent = prod(x.extent for x in self.axes)
        return [self.first + offset < extent] if extent % self.size else []


class _Side:
    """An operand on its way from global memory, through registers, to shared memory, where K is the outer axis."""

    def __init__(self, tiling: Tiling, operand: Operand, span: _Span, stack: dict[Var, Expr], thread: Var) -> None:
        self._tiling, self._operand, self._span, self._stack, self._thread = tiling, operand, span, stack, thread
        self._along_k = operand.innermost(tiling.con.k) > operand.innermost(span.axes)
        self._lanes = _lanes(operand, tiling.con.k if self._along_k else span.axes)
        self._vectors = span.size * tiling.depth // self._lanes
        self._shared = T.alloc_buffer((2, tiling.depth, span.size + LANES), "float32", scope="shared")
        self._fetched = T.alloc_buffer((ceil(self._vectors / tiling.threads), self._lanes), "float32", scope="local")

    def fetch(self, step: Expr) -> None:
        con, depth, span = self._tiling.con, self._tiling.depth, self._span
        with self._slots() as (slot, offset, k):
            k = step * depth + k
            if inside := span.holds(offset) + ([k < con.extents[3]] if con.extents[3] % depth else []):
                with T.vectorized(self._lanes) as i:
                    T.buffer_store(self._fetched, _ZERO, [slot, i])
            values = self._stack | coordinates(span.axes, span.first + offset) | coordinates(con.k, k)
            *outer, last = ir.substitute_cast(list(self._operand.indices), values)
            with ir.where(inside), T.vectorized(self._lanes) as i:
                T.buffer_store(self._fetched, tirx.BufferLoad(self._operand.buffer, [*outer, last + i]), [slot, i])

    def share(self, half: Expr) -> None:
        with self._slots() as (slot, offset, k), (T.unroll if self._along_k else T.vectorized)(self._lanes) as i:
            at = [half, k + i, offset] if self._along_k else [half, k, offset + i]
            T.buffer_store(self._shared, tirx.BufferLoad(self._fetched, [slot, i]), at)

    def factors(self, half: Expr, k: Expr) -> Var:
        registers = T.alloc_buffer((self._span.owned,), "float32", scope="local")
        with T.unroll(self._span.owned // LANES) as vector, T.vectorized(LANES) as i:
            value = tirx.BufferLoad(self._shared, [half, k, self._span.offset(vector) + i])
            T.buffer_store(registers, value, [vector * LANES + i])
        return registers

    @contextmanager
    def _slots(self) -> Iterator[tuple[Expr, Expr, Expr]]:
        """Each vector that the thread moves: its number, and where it starts in the span and in the step."""
        threads, across = self._tiling.threads, self._tiling.depth if self._along_k else self._span.size
        with T.unroll(ceil(self._vectors / threads)) as slot:
            vector = slot * threads + self._thread
            outer, inner = vector // (across // self._lanes), vector % (across // self._lanes) * self._lanes
            with ir.where([vector < self._vectors] if self._vectors % threads else []):
                yield (slot, outer, inner) if self._along_k else (slot, inner, outer)


def _sums(tiling: Tiling, a: _Side, b: _Side) -> Var:
    """The next step's loads are in flight while this one multiplies."""
    sums = T.alloc_buffer((tiling.thread_rows, tiling.thread_columns), "float32", scope="local")
    with T.unroll(tiling.thread_rows) as i, T.unroll(tiling.thread_columns) as j:
        T.buffer_store(sums, _ZERO, [i, j])

    def multiply(half: Expr) -> None:
        with T.unroll(tiling.depth) as k:
            left, right = a.factors(half, k), b.factors(half, k)
            with T.unroll(tiling.thread_rows) as i, T.unroll(tiling.thread_columns) as j:
                product = tirx.BufferLoad(left, [i]) * tirx.BufferLoad(right, [j])
                T.buffer_store(sums, tirx.BufferLoad(sums, [i, j]) + product, [i, j])

    def share(half: Expr) -> None:
        a.share(half)
        b.share(half)
        T.evaluate(T.tvm_storage_sync("shared"))

    first = tirx.const(0, "int32")
    a.fetch(first)
    b.fetch(first)
    share(first)
    if tiling.steps > 1:
        with T.serial(tiling.steps - 1) as step:
            a.fetch(step + 1)
            b.fetch(step + 1)
            multiply(step % 2)
            share((step + 1) % 2)
    multiply(tirx.const((tiling.steps - 1) % 2, "int32"))
    return sums


def _write(fused: FusedContraction, tiling: Tiling, sums: Var, stack: dict[Var, Expr], m: _Span, n: _Span) -> None:
    lanes = _lanes(tiling.con.c, n.axes)
    with T.unroll(m.owned) as i, T.unroll(n.owned // lanes) as vector:
        j = vector * lanes
        row, column = m.offset(i // LANES) + i % LANES, n.offset(j // LANES) + j % LANES
        with ir.where(m.holds(row) + n.holds(column)):
            values = stack | coordinates(m.axes, m.first + row) | coordinates(n.axes, n.first + column)
            fused.write(values, n.axes[-1], lanes, lambda lane: tirx.BufferLoad(sums, [i, j + lane]))


def _lanes(operand: Operand, axes: tuple[Axis, ...]) -> int:
    return LANES if operand.has_vectors(axes[-1], LANES) else 1
