"""The function for one config: a parallel loop over tasks, each of which computes some rows of one batch."""

import tvm.tirx.script.builder as T
from tvm import tirx
from tvm.ir import Expr
from tvm.script.ir_builder import IRBuilder

from tunespace.kit import coordinates, ir
from tunespace_attention.cpu.config import AttentionConfig
from tunespace_attention.cpu.key_lanes import KeyLanes
from tunespace_attention.cpu.row_lanes import RowLanes
from tunespace_attention.cpu.task import Task


def attention_function(config: AttentionConfig) -> tirx.PrimFunc:
    problem, strips = config.problem, config.strips
    writer = RowLanes if config.lanes_along == "rows" else KeyLanes
    with IRBuilder() as builder:
        with T.prim_func(s_tir=True):
            tasks = problem.batches * strips
            with (T.parallel if tasks > 1 else T.serial)(tasks) as index:
                place = coordinates(problem.batch, tirx.truncdiv(index, strips), truncate=True)
                batch = {variable: T.Bind(value) for variable, value in place.items()}
                strip = T.Bind(_strip_at(tirx.truncmod(index, strips), config))
                # The writers allocate their buffers before the branch. Inside it, TVM would let one side's buffers
                # share memory with the other side's registers, which then could not be registers.
                sizes = [config.strip_rows] * (strips > 1) + [config.last_strip_rows]
                *whole, last = (
                    writer(config, Task(problem, batch, strip * config.strip_rows, rows, config.lanes))
                    for rows in dict.fromkeys(sizes)
                )
                if whole:
                    with T.If(strip < strips - 1):
                        with T.Then():
                            whole[0].write()
                        with T.Else():
                            last.write()
                else:
                    last.write()
        return ir.main_function(problem.parameters, builder.get().body)


def _strip_at(turn: Expr, config: AttentionConfig) -> Expr:
    """Which strip of a batch a task computes.

    Each thread gets an equal run of consecutive tasks. Under a causal mask a strip's work grows with its position, so
    the strips are taken from both ends in turn, and every run holds about the same work.
    """
    if not any(config.problem.row_bounds):
        return turn
    pair = tirx.truncdiv(turn, 2)
    return pair + tirx.truncmod(turn, 2) * (config.strips - 1 - 2 * pair)
