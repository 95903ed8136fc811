"""The copies before the arithmetic: A with its padding, and a block of B as panels."""

from contextlib import ExitStack
from math import prod

import tvm.tirx.script.builder as T
from tvm import tirx
from tvm.ir import Expr, Var

from tunespace.api import ir
from tunespace_cpu_tiling.gemm.blocking import Blocking
from tunespace_cpu_tiling.gemm.problem import Problem, coordinates

_QUAD = 4


def flat(buffer: Var) -> Var:
    return T.decl_buffer((prod(ir.shape_of(buffer)),), ir.dtype_of(buffer), data=buffer.data)


def widened(problem: Problem, value: Expr) -> Expr:
    return value.astype(ir.dtype_of(problem.fused.total)).astype(problem.dtype)


def stage_a(problem: Problem) -> Var:
    """A, flat, where the tiles will read it."""
    source, staging = problem.con.a.buffer, problem.staging
    if staging is None:
        return flat(source)
    staged = T.alloc_buffer((prod(staging.shape),), problem.dtype)
    first = next((i for i, n in enumerate(staging.shape[:-1]) if n > 1), None)
    with ExitStack() as loops:
        at = [loops.enter_context((T.parallel if i == first else T.serial)(n)) for i, n in enumerate(staging.shape)]
        indices = [x - pad for x, pad in zip(at, staging.before, strict=True)]
        inside = [
            tirx.all(x >= 0, x < n)
            for x, n, padded in zip(indices, ir.shape_of(source), staging.shape, strict=True)
            if padded > n
        ]
        value = widened(problem, tirx.BufferLoad(source, indices))
        value = tirx.if_then_else(tirx.all(*inside), value, tirx.const(0, problem.dtype)) if inside else value
        T.buffer_store(staged, value, [sum(x * prod(staging.shape[i + 1 :]) for i, x in enumerate(at))])
    return staged


def pack_b(blocking: Blocking, packed: Var, stack: Expr, first_k: Expr, first_n: Expr) -> None:
    """`packed[panel, k, column]`, for the block that starts at those indices."""
    problem, depth, width = blocking.problem, blocking.depth, blocking.width
    b, along_k = problem.con.b, problem.k_stride(problem.b_strides) == 1

    def indices(k: Expr, column: Expr) -> list[Expr]:
        values = coordinates(problem.stack, stack) | coordinates(problem.con.k, first_k + k)
        values[problem.n.var] = first_n + column
        return ir.substitute_cast(list(b.indices), values)

    in_quads = depth % _QUAD == problem.run % _QUAD == blocking.lanes % _QUAD == 0
    if along_k and in_quads and b.dtype == problem.dtype == "float32":
        with T.serial(blocking.panels) as panel, T.serial(blocking.vectors) as vector, T.serial(depth // _QUAD) as quad:

            def piece(column: int) -> Expr:
                *outer, last = indices(quad * _QUAD, panel * width + vector * blocking.lanes + column)
                return tirx.BufferLoad(b.buffer, [*outer, tirx.Ramp(last, tirx.const(1, ir.dtype_of(last)), _QUAD)])

            for k, row in enumerate(_transposed([piece(x) for x in range(blocking.lanes)])):
                start = (panel * depth + quad * _QUAD + k) * width + vector * blocking.lanes
                T.buffer_store(packed, row, [tirx.Ramp(start, 1, blocking.lanes)])
        return
    with T.serial(depth) as k, T.serial(blocking.panels) as panel, T.vectorized(width) as column:
        value = widened(problem, tirx.BufferLoad(b.buffer, indices(k, panel * width + column)))
        T.buffer_store(packed, value, [(panel * depth + k) * width + column])


def _transposed(pieces: list[Expr]) -> list[Expr]:
    """Four vectors from a piece of four for each lane. No shuffle crosses 128 bits, where x86's are slow."""
    lanes = len(pieces)

    def shuffled(a: Expr, b: Expr, pattern: tuple[int, ...]) -> Expr:
        picks = [x // _QUAD * lanes + start + x % _QUAD for start in range(0, lanes, _QUAD) for x in pattern]
        return T.Bind(tirx.Shuffle([a, b], picks))

    rows = [
        T.Bind(tirx.Shuffle(pieces[i::_QUAD], list(range(lanes))) if lanes > _QUAD else pieces[i]) for i in range(_QUAD)
    ]
    halves = [[shuffled(rows[i], rows[i + 1], x) for i in (0, 2)] for x in ((0, 4, 1, 5), (2, 6, 3, 7))]
    return [shuffled(a, b, x) for a, b in halves for x in ((0, 1, 4, 5), (2, 3, 6, 7))]
