"""The function for one config: a parallel loop over tasks, each of which computes some rows of one batch."""

from dataclasses import replace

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
    tasks = config.problem.batches * config.strips
    with IRBuilder() as builder:
        with T.prim_func(s_tir=True), (T.parallel if tasks > 1 else T.serial)(tasks) as index:
            if config.lanes_along == "rows":
                _write_row_lanes(config, _task_at(index, config), _task_at(tirx.min(index + 1, tasks - 1), config))
            else:
                KeyLanes(config, _task_at(index, config)).write()
        return ir.main_function(config.problem.parameters, builder.get().body)


def _write_row_lanes(config: AttentionConfig, task: Task, following: Task) -> None:
    """A last strip with fewer vectors than the others gets code of its own."""
    # Both writers allocate their buffers before the branch. Inside it, TVM would let one side's buffers share memory
    # with the other side's registers, which then could not be registers.
    last = RowLanes(config, replace(task, rows=config.last_strip_rows), following)
    if config.strips == 1 or config.last_strip_rows == config.strip_rows:
        last.write()
        return
    whole = RowLanes(config, task, following)
    with T.If(task.first_row < (config.strips - 1) * config.strip_rows):
        with T.Then():
            whole.write()
        with T.Else():
            last.write()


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
