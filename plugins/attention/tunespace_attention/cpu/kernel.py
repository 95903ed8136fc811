"""The function for one config: a parallel loop over tasks, each of which computes some rows of one batch."""

from contextlib import ExitStack
from dataclasses import replace

import tvm.tirx.script.builder as T
from tvm import tirx
from tvm.ir import Expr
from tvm.script.ir_builder import IRBuilder

from tunespace.kit import coordinates, ir, largest
from tunespace_attention.cpu.config import AttentionConfig
from tunespace_attention.cpu.key_lanes import KeyLanes
from tunespace_attention.cpu.row_lanes import RowLanes
from tunespace_attention.cpu.task import Task


def attention_function(config: AttentionConfig) -> tirx.PrimFunc:
    tasks = config.problem.batches * config.strips
    with IRBuilder() as builder:
        with T.prim_func(s_tir=True), (T.parallel if tasks != 1 else T.serial)(tasks) as index:
            if config.lanes_along == "rows":
                _write_row_lanes(config, _task_at(index, config), _task_at(tirx.min(index + 1, tasks - 1), config))
            else:
                KeyLanes(config, _task_at(index, config)).write()
        return ir.main_function(config.problem.parameters, builder.get().body)


def _write_row_lanes(config: AttentionConfig, task: Task, following: Task) -> None:
    """A last strip with fewer vectors than the others gets code of its own."""
    # The writers allocate their buffers before the branches. Inside, TVM would let one side's buffers share memory
    # with the other side's registers, which then could not be registers.
    has_whole_strips = largest(config.rows) > max(config.lower_strips, default=0)
    heights = [*config.lower_strips, *[config.strip_rows] * has_whole_strips]
    *lower, highest = (RowLanes(config, replace(task, rows=rows), following) for rows in heights)
    with ExitStack() as otherwise:
        for writer in lower:
            otherwise.enter_context(T.If(task.real_rows <= writer.rows))
            with T.Then():
                writer.write()
            otherwise.enter_context(T.Else())
        highest.write()


def _task_at(index: Expr, config: AttentionConfig) -> Task:
    place = coordinates(config.problem.batch, tirx.truncdiv(index, config.strips), truncate=True)
    batch = {variable: T.Bind(value) for variable, value in place.items()}
    first_row = T.Bind(_strip_at(tirx.truncmod(index, config.strips), config) * config.strip_rows)
    return Task(config.problem, batch, first_row, config.strip_rows, config.lanes)


def _strip_at(turn: Expr, config: AttentionConfig) -> Expr:
    """Which strip of a batch a task computes.

    Each thread gets an equal run of consecutive tasks. Under a causal mask a strip's work grows with its position, so
    the strips are taken from both ends in turn, and every run holds about the same work.
    """
    if not any(config.problem.row_bounds):
        return turn
    pair = tirx.truncdiv(turn, 2)
    return pair + tirx.truncmod(turn, 2) * (config.strips - 1 - 2 * pair)
