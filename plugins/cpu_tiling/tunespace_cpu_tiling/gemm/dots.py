"""A matrix times a vector, where both run along K. Each element is read once, so nothing is packed."""

from dataclasses import dataclass
from itertools import product
from math import ceil

import tvm
import tvm.tirx.script.builder as T
from tvm import tirx
from tvm.ir import Expr, Var
from tvm.script.ir_builder import IRBuilder

from tunespace.api import Context, Declined, KernelRule, Knobs, KnobSpace, Lowered, Target, ir, require_positive
from tunespace_cpu_tiling.gemm.copies import flat, stage_a
from tunespace_cpu_tiling.gemm.kernel import store_result
from tunespace_cpu_tiling.gemm.problem import Problem, find_problem, offset_of
from tunespace_cpu_tiling.registers import lanes_of, register_count

Match = tuple[Problem, list[Var]]

_MOST_ROWS = 4


@dataclass(frozen=True)
class RowDots(KernelRule):
    """Compute a dense layer of a few rows as dot products, over several rows of the weight at once."""

    name: str = "cpu-gemv"
    streams: tuple[int, ...] = (1, 2, 3, 4, 6, 8)
    """Rows of the weight that are read side by side. One core needs several to draw its share of the bandwidth."""
    vectors: tuple[int, ...] = (1, 2, 4)
    """Sums that each has in flight."""

    promise = 50
    family_suffix = "gemv"

    def __post_init__(self) -> None:
        require_positive(self, "streams", "vectors")

    def serves(self, target: Target) -> bool | Declined:
        return target.is_cpu or Declined("needs a CPU")

    def match(self, func: tirx.PrimFunc, context: Context) -> Match | Declined:
        if isinstance(problem := find_problem(func), Declined):
            return problem
        _, m, _, k = problem.extents
        if m > _MOST_ROWS:
            return Declined(f"has {m} rows; past {_MOST_ROWS}, packing pays")
        if problem.run < k or {problem.k_stride(x) for x in (problem.a_strides, problem.b_strides)} != {1}:
            return Declined("an operand does not run along K in memory")
        if problem.con.b.dtype != problem.dtype:
            return Declined(f"its weight is {problem.con.b.dtype}; needs {problem.dtype}")
        return problem, list(func.params)

    def knobs(self, match: Match, context: Context) -> KnobSpace:
        (_, m, n, k), lanes = match[0].extents, lanes_of(match[0].dtype, context.target)

        def allowed(knobs: Knobs) -> bool | Declined:
            streams, vectors = int(knobs["streams"]), int(knobs["vectors"])
            if streams > n or vectors * lanes > k:
                return Declined("the tile is larger than the problem")
            return m * (streams * vectors + 1) < register_count(context.target) or Declined("it needs more registers")

        def prior(knobs: Knobs) -> float:
            return 1 + 1 / int(knobs["streams"]) + 1 / (m * int(knobs["streams"]) * int(knobs["vectors"]))

        return KnobSpace({"streams": self.streams, "vectors": self.vectors}, allowed, prior)

    def lower(self, match: Match, knobs: Knobs, context: Context) -> Lowered:
        problem, streams, vectors = match[0], int(knobs["streams"]), int(knobs["vectors"])
        (stacks, _, n, _), blocks = problem.extents, ceil(problem.extents[2] / streams)
        with IRBuilder() as builder:
            with T.prim_func(s_tir=True):
                a, b = stage_a(problem), flat(problem.con.b.buffer)
                with T.parallel(stacks * blocks) as task:
                    first_n = T.Bind(tirx.min(task % blocks * streams, n - streams))  # the last block overlaps
                    _dots(
                        problem,
                        a,
                        b,
                        task // blocks,
                        first_n,
                        streams,
                        vectors,
                        lanes_of(problem.dtype, context.target),
                    )
            return Lowered(tvm.IRModule({"main": ir.main_function(match[1], builder.get().body)}))


def _dots(problem: Problem, a: Var, b: Var, stack: Expr, first_n: Expr, streams: int, vectors: int, lanes: int) -> None:
    _, m, _, k = problem.extents
    width, zero = vectors * lanes, tirx.const(0, problem.dtype)

    def start_in_a(row: Expr) -> Expr:
        strides = problem.a_strides
        return problem.a_offset + offset_of(problem.stack, strides, stack) + offset_of(problem.con.m, strides, row)

    def start_in_b(stream: Expr | int) -> Expr:
        strides = problem.b_strides
        return problem.b_offset + offset_of(problem.stack, strides, stack) + (first_n + stream) * strides[problem.n]

    places = list(product(range(m), range(streams), range(vectors)))
    registers = T.alloc_buffer((len(places),), f"{problem.dtype}x{lanes}", scope="local")
    parts, total = (
        T.alloc_buffer((len(places) * lanes,), problem.dtype),
        T.alloc_buffer((1,), problem.dtype, scope="local"),
    )
    for index in range(len(places)):
        T.buffer_store(registers, tirx.Broadcast(zero, lanes), [index])
    with T.serial(k // width) as step:
        for index, (i, j, vector) in enumerate(places):
            x = tirx.BufferLoad(
                a, [tirx.Ramp(start_in_a(tirx.const(i, "int32")) + step * width + vector * lanes, 1, lanes)]
            )
            y = tirx.BufferLoad(b, [tirx.Ramp(start_in_b(j) + step * width + vector * lanes, 1, lanes)])
            T.buffer_store(registers, x * y + tirx.BufferLoad(registers, [index]), [index])
    for index in range(len(places)):
        T.buffer_store(parts, tirx.BufferLoad(registers, [index]), [tirx.Ramp(index * lanes, 1, lanes)])
    with T.serial(m) as row, T.serial(streams) as stream:
        T.buffer_store(total, zero, [0])
        with T.serial(width) as lane:
            part = tirx.BufferLoad(parts, [(row * streams + stream) * width + lane])
            T.buffer_store(total, tirx.BufferLoad(total, [0]) + part, [0])
        with T.serial(k - k % width, k) as rest:
            term = tirx.BufferLoad(a, [start_in_a(row) + rest]) * tirx.BufferLoad(b, [start_in_b(stream) + rest])
            T.buffer_store(total, tirx.BufferLoad(total, [0]) + term, [0])
        store_result(problem, tirx.BufferLoad(total, [0]), stack, row, first_n + stream)
