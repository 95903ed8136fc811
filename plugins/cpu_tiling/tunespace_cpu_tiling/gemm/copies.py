"""The copies before the arithmetic: A with its padding, and a block of B as panels."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import reduce
from math import prod
from operator import mul

import tvm.tirx.script.builder as T
from tvm import tirx
from tvm.ir import Expr, Var

from tunespace.kit import coordinates, ir, largest, place_values, size_of
from tunespace_cpu_tiling.building import flat
from tunespace_cpu_tiling.gemm.config import GemmConfig
from tunespace_cpu_tiling.gemm.problem import StackedProblem

_QUAD = 4  # float32 values, or words, in 128 bits


def widened(problem: StackedProblem, value: Expr) -> Expr:
    return value.astype(problem.gemm.sum_type).astype(problem.dtype)


def stage_a(problem: StackedProblem) -> Var:
    """Return A as a flat buffer with the layout `problem.a_layout`, after copying it if it cannot be read in place."""
    gemm, source, words = problem.gemm, problem.gemm.a.buffer, problem.words
    dtype = words.part_type if words else problem.dtype

    def allocated(count: int) -> Var:
        """The last word of a ragged K reaches past the last value, so the copy ends with some zeros."""
        buffer = T.alloc_buffer((largest(count) + problem.per_step - 1,), dtype)
        for extra in range(problem.per_step - 1):
            T.buffer_store(buffer, tirx.const(0, dtype), [ir.expression_of(count + extra)])
        return buffer

    def converted(value: Expr) -> Expr:
        return words.parts(value, of_a=True) if words else widened(problem, value)

    if problem.gathers_a:
        rows, depth = size_of(gemm.batch + gemm.m), size_of(gemm.k)
        staged = allocated(rows * depth)
        with T.parallel(rows) as row, T.serial(depth) as k:
            at = coordinates(gemm.batch + gemm.m, row, truncate=True) | coordinates(gemm.k, k, truncate=True)
            T.buffer_store(staged, converted(ir.substitute_cast([gemm.a.value], at)[0]), [row * depth + k])
        return staged
    are_words = words is not None and words.part_bits == 8 and not words.flips_a and not problem.is_ragged
    if not any(map(any, problem.borders)) and (are_words or gemm.a.dtype == gemm.sum_type == problem.dtype):
        return flat(source)
    sizes = ir.shape_of(source)
    shape = [size + sum(border) for size, border in zip(sizes, problem.borders, strict=True)]
    staged = allocated(prod(shape))
    outermost = next((i for i, extent in enumerate(shape[:-1]) if extent != 1), None)
    with ExitStack() as nest:
        loops = [nest.enter_context((T.parallel if i == outermost else T.serial)(n)) for i, n in enumerate(shape)]
        indices = [loop - before for loop, (before, _) in zip(loops, problem.borders, strict=True)]
        inside = [tirx.all(indices[i] >= 0, indices[i] < size) for i, size in enumerate(sizes) if shape[i] != size]
        value, zero = converted(tirx.BufferLoad(source, indices)), converted(tirx.const(0, gemm.a.dtype))
        value = tirx.if_then_else(tirx.all(*inside), value, zero) if inside else value
        T.buffer_store(staged, value, [sum(map(mul, loops, place_values(shape)))])
    return staged


def _place_in_b(problem: StackedProblem, stack: Expr, k: Expr, column: Expr, part: int = 0) -> dict[Var, Expr]:
    """The axes' values for one of the values in a step."""
    last_axis = problem.gemm.k[-1]
    at = coordinates(problem.stack, stack, truncate=True) | coordinates(problem.k, k, truncate=True)
    return at | {last_axis.var: at[last_axis.var] * problem.per_step + part, problem.n.var: column}


def step_of_b(problem: StackedProblem, stack: Expr, k: Expr, column: Expr) -> Expr:
    """One step of one column of B, as a panel holds it."""
    b, words, last_axis = problem.gemm.b, problem.words, problem.gemm.k[-1]
    if words is None:
        return widened(problem, ir.substitute_cast([b.value], _place_in_b(problem, stack, k, column))[0])
    parts = []
    for part in range(words.size):
        value = ir.substitute_cast([b.value], at := _place_in_b(problem, stack, k, column, part))[0]
        bits = value.astype(f"uint{words.part_bits}").astype("uint32") << tirx.const(part * words.part_bits, "uint32")
        is_inside = at[last_axis.var] < last_axis.extent
        parts.append(tirx.if_then_else(is_inside, bits, tirx.const(0, "uint32")) if problem.is_ragged else bits)
    return tirx.reinterpret(problem.dtype, reduce(tirx.bitwise_or, parts))


def pack_b(config: GemmConfig, packed: Var, stack: Expr, first_k: Expr, first_n: Expr) -> None:
    """Copy the block of B that starts at `first_k` and `first_n` to `packed[panel, k, column]`."""
    problem, depth, width = config.problem, config.depth, config.width
    b, words = problem.gemm.b, problem.words

    def quad_at(k: Expr, column: Expr) -> Expr:
        *outer, last = ir.substitute_cast(list(b.indices), _place_in_b(problem, stack, first_k + k, first_n + column))
        lanes = tirx.Ramp(last, tirx.const(1, ir.dtype_of(last)), _QUAD * problem.per_step)
        values = tirx.BufferLoad(b.buffer, [*outer, lanes])
        return tirx.reinterpret(f"{problem.dtype}x{_QUAD}", words.parts(values)) if words else values

    if quads := _quads_in_block(config):
        with T.serial(config.panels) as panel, T.serial(config.vectors) as vector, T.serial(quads) as quad:
            first_column = panel * width + vector * config.lanes
            pieces = [quad_at(quad * _QUAD, first_column + lane) for lane in range(config.lanes)]
            for k, row in enumerate(_transposed(pieces)):
                start = (panel * depth + quad * _QUAD + k) * width + vector * config.lanes
                T.buffer_store(packed, row, [tirx.Ramp(start, 1, config.lanes)])
    if quads * _QUAD != depth:
        with T.serial(quads * _QUAD, depth) as k, T.serial(config.panels) as panel, T.vectorized(width) as column:
            value = step_of_b(problem, stack, first_k + k, first_n + (panel * width + column))
            T.buffer_store(packed, value, [(panel * depth + k) * width + column])


def sum_excess(config: GemmConfig, packed: Var, row_at: Callable[[Expr, Expr], Expr], excess: Var) -> None:
    """For each column of a packed block, work out how much flipping the signs of A adds to its sums.

    `row_at` says where a step of a panel lies in `packed`.
    """
    words, lanes = config.problem.words, config.lanes
    assert words is not None
    totals = T.alloc_buffer((config.vectors,), f"int32x{lanes}", scope="local")
    with T.serial(config.panels) as panel:
        for vector in range(config.vectors):
            T.buffer_store(totals, tirx.Broadcast(tirx.const(0, "int32"), lanes), [vector])
        with T.serial(config.depth) as k:
            for vector in range(config.vectors):
                start = row_at(panel, k) + vector * lanes
                b = tirx.BufferLoad(packed, [tirx.Ramp(start, 1, lanes)])
                T.buffer_store(totals, words.excess(b, tirx.BufferLoad(totals, [vector])), [vector])
        for vector in range(config.vectors):
            slot = tirx.Ramp(panel * config.width + vector * lanes, 1, lanes)
            T.buffer_store(excess, tirx.BufferLoad(totals, [vector]), [slot])


def _quads_in_block(config: GemmConfig) -> int:
    """How many times four steps of a column can be read as one vector, from the start of a block of B."""
    problem, b = config.problem, config.problem.gemm.b
    is_plain = b.prologue is None and (problem.words is not None or b.dtype == problem.dtype == "float32")
    if not is_plain or problem.k_strides[1] != problem.per_step or config.lanes % _QUAD:
        return 0
    if len(problem.k) == 1:
        return (config.depth - problem.is_ragged) // _QUAD
    in_quads = config.depth % _QUAD == problem.run % _QUAD == 0 and not problem.is_ragged
    return config.depth // _QUAD if in_quads else 0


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
