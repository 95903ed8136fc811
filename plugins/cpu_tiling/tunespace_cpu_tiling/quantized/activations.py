"""Copies the activations, as float32 and in the order in which the weights are decoded.

A copy has whole tiles of rows. The rows past the last repeat it, and their results are not stored.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import tvm.tirx.script.builder as T
from tvm import tirx
from tvm.ir import Expr, Var

from tunespace.kit import ir, largest
from tunespace_cpu_tiling.building import load_vector, on_stack, sum_of_lanes, transposed
from tunespace_cpu_tiling.quantized.problem import CodedProblem

_LEAST_PARALLEL_COPY = 1 << 15  # elements: fewer take less time than starting the threads

Reader = Callable[[Expr, Expr, Var, Expr], None]
"""Takes a row, the number of a chunk, a buffer and an offset into it. It stores that chunk of the row there."""


def stage_rows(problem: CodedProblem, rows: int) -> Var:
    """The activations as `[tile, chunk, row, place]`, for tiles of this many rows."""
    m, _, k = problem.gemm.extents
    padded = -(-m // rows) * rows
    read, staged = _reader(problem), T.alloc_buffer((largest(padded) * k,), "float32")
    with _copy_loop(padded, k) as row, T.serial(problem.chunks) as number:
        read(row, number, staged, ((row // rows * problem.chunks + number) * rows + row % rows) * problem.chunk.size)
    return staged


def stage_transposed(problem: CodedProblem, rows: int, run: int) -> Var:
    """The activations as `[tile, step, row, place]`, where a step is `run` places along K, for tiles of `rows` rows."""
    (m, _, k), size, lanes = problem.gemm.extents, problem.chunk.size, problem.lanes
    tiles, side = -(-m // rows), lanes // run
    read, staged = _reader(problem), T.alloc_buffer((largest(tiles) * rows * k,), "float32")
    with _copy_loop(tiles * problem.chunks, rows * size) as piece, T.serial(rows // side) as vector:
        in_rows = on_stack(side * size, "float32")
        with T.serial(side) as row:
            read(piece // problem.chunks * rows + vector * side + row, piece % problem.chunks, in_rows, row * size)
        with T.serial(size // lanes) as part:
            square = [load_vector(in_rows, row * size + part * lanes, lanes) for row in range(side)]
            for step, values in enumerate(transposed(square, run)):
                place = (piece * size + part * lanes + step * run) * rows + vector * lanes
                T.buffer_store(staged, values, [tirx.Ramp(place, 1, lanes)])
    return staged


@contextmanager
def _copy_loop(count: int, elements: int) -> Iterator[Expr]:
    """A loop over `count` pieces of so many elements, on all threads if that pays."""
    is_worth_threads = count != 1 and largest(count) * elements >= _LEAST_PARALLEL_COPY
    with (T.parallel if is_worth_threads else T.serial)(count) as piece:
        yield piece


def _reader(problem: CodedProblem) -> Reader:
    """Compute the sums that the activations need of their rows, as a norm's do, and return what reads them."""
    gemm, (m, _, k), chunk, lanes = problem.gemm, problem.gemm.extents, problem.chunk, problem.lanes
    totals = {each.total: T.alloc_buffer((largest(m),), "float32") for each in gemm.row_sums}

    def element(value: Expr, row: Expr, depth: Expr) -> Expr:
        sums = {total: tirx.BufferLoad(buffer, [row]) for total, buffer in totals.items()}
        return ir.substitute([value], {gemm.row.var: row, gemm.depth.var: depth, **sums})[0].astype("float32")

    for row_sum in gemm.row_sums:
        with _copy_loop(m, k) as row:
            parts = on_stack(lanes, "float32")
            T.buffer_store(parts, tirx.Broadcast(tirx.const(0, "float32"), lanes), [tirx.Ramp(0, 1, lanes)])
            with T.serial(k // lanes) as step, T.vectorized(lanes) as lane:
                term = element(row_sum.term, row, step * lanes + lane)
                T.buffer_store(parts, tirx.BufferLoad(parts, [lane]) + term, [lane])
            T.buffer_store(totals[row_sum.total], sum_of_lanes(load_vector(parts, 0, lanes)), [row])

    def read(row: Expr, number: Expr, buffer: Var, offset: Expr) -> None:
        plain, starts = on_stack(chunk.size, "float32"), range(0, chunk.size, lanes)
        for start in starts:
            with T.vectorized(lanes) as lane:
                value = element(gemm.activation, tirx.min(row, m - 1), number * chunk.size + start + lane)
                T.buffer_store(plain, value, [start + lane])
        vectors = [T.Bind(load_vector(plain, start, lanes)) for start in starts]
        for start in starts:
            in_order = tirx.Shuffle(vectors, chunk.order[start : start + lanes])
            T.buffer_store(buffer, in_order, [tirx.Ramp(offset + start, 1, lanes)])

    return read
