"""The copies before the arithmetic: A with its padding, and a block of B as panels."""

from contextlib import ExitStack
from math import prod
from operator import mul

import tvm.tirx.script.builder as T
from tvm import tirx
from tvm.ir import Expr, Var

from tunespace.kit import coordinates, ir, place_values, size_of
from tunespace_cpu_tiling.gemm.config import GemmConfig
from tunespace_cpu_tiling.gemm.problem import StackedProblem

_QUAD = 4  # float32 values in 128 bits


def flat(buffer: Var) -> Var:
    return T.decl_buffer((prod(ir.shape_of(buffer)),), ir.dtype_of(buffer), data=buffer.data)


def widened(problem: StackedProblem, value: Expr) -> Expr:
    return value.astype(problem.gemm.sum_type).astype(problem.dtype)


def stage_a(problem: StackedProblem) -> Var:
    """Return A as a flat buffer with the layout `problem.a_layout`, after copying it if it cannot be read in place."""
    gemm, source = problem.gemm, problem.gemm.a.buffer
    if gemm.a.prologue is not None:
        rows, depth = size_of(gemm.batch + gemm.m), size_of(gemm.k)
        staged = T.alloc_buffer((rows * depth,), problem.dtype)
        with T.parallel(rows) as row, T.serial(depth) as k:
            at = coordinates(gemm.batch + gemm.m, row, truncate=True) | coordinates(gemm.k, k, truncate=True)
            T.buffer_store(staged, widened(problem, ir.substitute_cast([gemm.a.value], at)[0]), [row * depth + k])
        return staged
    if not any(map(any, problem.borders)) and gemm.a.dtype == gemm.sum_type == problem.dtype:
        return flat(source)
    sizes = ir.shape_of(source)
    shape = [size + sum(border) for size, border in zip(sizes, problem.borders, strict=True)]
    staged = T.alloc_buffer((prod(shape),), problem.dtype)
    outermost = next((i for i, extent in enumerate(shape[:-1]) if extent > 1), None)
    with ExitStack() as nest:
        loops = [nest.enter_context((T.parallel if i == outermost else T.serial)(n)) for i, n in enumerate(shape)]
        indices = [loop - before for loop, (before, _) in zip(loops, problem.borders, strict=True)]
        inside = [tirx.all(indices[i] >= 0, indices[i] < size) for i, size in enumerate(sizes) if shape[i] > size]
        value = widened(problem, tirx.BufferLoad(source, indices))
        value = tirx.if_then_else(tirx.all(*inside), value, tirx.const(0, problem.dtype)) if inside else value
        T.buffer_store(staged, value, [sum(map(mul, loops, place_values(shape)))])
    return staged


def pack_b(config: GemmConfig, packed: Var, stack: Expr, first_k: Expr, first_n: Expr) -> None:
    """Copy the block of B that starts at `first_k` and `first_n` to `packed[panel, k, column]`."""
    problem, depth, width = config.problem, config.depth, config.width
    b, along_k = problem.gemm.b, problem.k_strides[1] == 1

    def value_at(k: Expr, column: Expr) -> Expr:
        at = coordinates(problem.stack, stack, truncate=True) | coordinates(problem.gemm.k, first_k + k, truncate=True)
        return ir.substitute_cast([b.value], at | {problem.n.var: first_n + column})[0]

    in_quads = depth % _QUAD == problem.run % _QUAD == config.lanes % _QUAD == 0
    if along_k and in_quads and problem.is_ready(b) and b.dtype == "float32":
        with T.serial(config.panels) as panel, T.serial(config.vectors) as vector, T.serial(depth // _QUAD) as quad:

            def piece(column: int) -> Expr:
                *outer, last = value_at(quad * _QUAD, panel * width + vector * config.lanes + column).indices
                return tirx.BufferLoad(b.buffer, [*outer, tirx.Ramp(last, tirx.const(1, ir.dtype_of(last)), _QUAD)])

            for k, row in enumerate(_transposed([piece(lane) for lane in range(config.lanes)])):
                start = (panel * depth + quad * _QUAD + k) * width + vector * config.lanes
                T.buffer_store(packed, row, [tirx.Ramp(start, 1, config.lanes)])
        return
    with T.serial(depth) as k, T.serial(config.panels) as panel, T.vectorized(width) as column:
        value = widened(problem, value_at(k, panel * width + column))
        T.buffer_store(packed, value, [(panel * depth + k) * width + column])


def _transposed(pieces: list[Expr]) -> list[Expr]:
    """Turn one piece of four values for each lane into four vectors. No shuffle crosses 128 bits: x86 is slow there."""
    lanes = len(pieces)

    def shuffled(a: Expr, b: Expr, pattern: tuple[int, ...]) -> Expr:
        picks = [lane // _QUAD * lanes + start + lane % _QUAD for start in range(0, lanes, _QUAD) for lane in pattern]
        return T.Bind(tirx.Shuffle([a, b], picks))

    rows = [
        T.Bind(tirx.Shuffle(pieces[i::_QUAD], list(range(lanes))) if lanes > _QUAD else pieces[i]) for i in range(_QUAD)
    ]
    halves = [[shuffled(rows[i], rows[i + 1], pattern) for i in (0, 2)] for pattern in ((0, 4, 1, 5), (2, 6, 3, 7))]
    return [shuffled(a, b, pattern) for a, b in halves for pattern in ((0, 1, 4, 5), (2, 3, 6, 7))]
