"""The loops of one config, as a TIR function.

Rows need different variants, so they cannot share B in registers. A block of B stays in the L1 cache instead, and the
rows pass by it one at a time.
"""

import tvm.tirx.script.builder as T
from tvm import tirx
from tvm.ir import Expr, Var
from tvm.script.ir_builder import IRBuilder

from tunespace.kit import ir, largest, unravel
from tunespace_cpu_tiling.gemm.byte_gemm.config import LANES, VARIANTS, ByteConfig
from tunespace_cpu_tiling.gemm.byte_gemm.operands import Entries, multiply_add, pack_variants, split_a


def byte_function(config: ByteConfig) -> tirx.PrimFunc:
    problem, (stacks, m, n, _), width = config.problem, config.problem.extents, config.width
    with IRBuilder() as builder:
        with T.prim_func(s_tir=True):
            a = split_a(config)
            with (T.parallel if config.tasks != 1 else T.serial)(config.tasks) as task:
                stack, split, panel = unravel(task, (stacks, config.splits, config.panels))
                # The last panel moves left to end at the edge. It writes some results again, with the same values.
                first_m, first_n = split * config.rows, T.Bind(tirx.min(panel * width, n - width))
                rows, first_row = tirx.min(config.rows, m - first_m), stack * m + first_m
                b = T.alloc_buffer((config.depth * VARIANTS * width,), "int32")
                sums, column_terms = _zeros(config.rows * width), _zeros(width)
                for first, depth, count in config.blocks:
                    with T.serial(count) as block:
                        first_step = first + block * depth
                        pack_variants(config, b, column_terms, depth, (stack, first_step, first_n))
                        with T.serial(rows) as row:
                            in_a = T.Bind(a.place(first_row + row, first_step, depth))
                            _multiply_row(config, a.entries, in_a, b, depth, sums, row * width)
                with T.serial(rows) as row, T.vectorized(width) as column:
                    terms = tirx.BufferLoad(a.terms, [first_row + row]) + tirx.BufferLoad(column_terms, [column])
                    total = tirx.BufferLoad(sums, [row * width + column]) + terms
                    problem.store(total, stack, first_m + row, first_n + column)
        return ir.main_function(problem.gemm.parameters, builder.get().body)


def _zeros(count: int) -> Var:
    buffer = T.alloc_buffer((largest(count),), "int32")
    with T.serial(count) as index:
        T.buffer_store(buffer, 0, [index])
    return buffer


def _multiply_row(config: ByteConfig, a: Entries, in_a: Expr, b: Var, depth: int, sums: Var, in_sums: Expr) -> None:
    """Add the product of one row of A and one block of B to the row's sums."""
    registers = T.alloc_buffer((config.vectors,), f"int32x{LANES}", scope="local")
    slots = [[tirx.Ramp(in_sums + vector * LANES, 1, LANES)] for vector in range(config.vectors)]
    for vector, slot in enumerate(slots):
        T.buffer_store(registers, tirx.BufferLoad(sums, slot), [vector])
    with T.serial(depth) as step:
        magnitudes, signs, variant = (
            T.Bind(tirx.BufferLoad(buffer, [in_a + step])) for buffer in (a.magnitudes, a.signs, a.variants)
        )
        # In 64 bits, LLVM folds each vector's distance from the first into its load.
        in_b = step.astype("int64") * (VARIANTS * config.width) + variant.astype("int64")
        for vector in range(config.vectors):
            words = tirx.BufferLoad(b, [tirx.Ramp(in_b + vector * LANES, tirx.const(1, "int64"), LANES)])
            total = multiply_add(magnitudes, signs, words, tirx.BufferLoad(registers, [vector]))
            T.buffer_store(registers, total, [vector])
    for vector, slot in enumerate(slots):
        T.buffer_store(sums, tirx.BufferLoad(registers, [vector]), slot)
