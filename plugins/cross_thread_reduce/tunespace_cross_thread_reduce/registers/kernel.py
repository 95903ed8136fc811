"""The launches of one setting, as a TIR function."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field

import tvm.tirx.script.builder as T
from tvm import tirx
from tvm.ir import Expr, Var
from tvm.script.ir_builder import IRBuilder

from tunespace.kit import ir, largest
from tunespace_cross_thread_reduce.registers.cluster import share_in_cluster
from tunespace_cross_thread_reduce.registers.config import RowsConfig
from tunespace_cross_thread_reduce.registers.pieces import accumulator, share
from tunespace_cross_thread_reduce.registers.problem import Reduction, Stream

_MOST_UNROLLED = 16  # vectors of a thread; a longer loop is unrolled only in part


def row_function(config: RowsConfig) -> tirx.PrimFunc:
    problem = config.problem
    with IRBuilder() as builder:
        with T.prim_func(s_tir=True):
            if config.launches == 1:
                with _launch(config, config.splits) as thread:
                    thread.hold()
                    for reduction in problem.reductions:
                        thread.reduce(reduction)
                    thread.write()
            else:
                _in_parts(config)
        return ir.main_function(problem.parameters, builder.get().body)


def _in_parts(config: RowsConfig) -> None:
    """One launch for each reduction, which leaves a part for each block, and a last launch for the output."""
    problem = config.problem
    shape = largest(problem.rows), config.splits
    parts = {reduction: T.alloc_buffer(shape, ir.dtype_of(reduction.result)) for reduction in problem.reductions}
    for index, reduction in enumerate(problem.reductions):
        with _launch(config, config.splits) as thread:
            thread.fold_parts(problem.reductions[:index], parts)
            thread.reduce(reduction)
            with T.If(tirx.EQ(thread.lane, 0)), T.Then():
                T.buffer_store(parts[reduction], thread.values[reduction.result], [thread.row, thread.split])
    with _launch(config, config.splits if problem.writes_rows else 1) as thread:
        thread.fold_parts(problem.reductions, parts)
        thread.write()


@contextmanager
def _launch(config: RowsConfig, splits: int) -> Iterator["_Thread"]:
    rows = config.problem.rows
    with (
        T.launch_thread("clusterCtaIdx.x", splits) if config.cluster else nullcontext(),
        T.thread_binding(-(-rows // config.stacked) * splits, thread="blockIdx.x") as block,
        T.thread_binding(config.stacked, thread="threadIdx.y") as place,
        T.thread_binding(config.threads, thread="threadIdx.x") as lane,
    ):
        row = block // splits * config.stacked + place
        if rows % config.stacked:  # threads past the last row repeat it, since they have to take part in the barriers
            yield _Thread(config, tirx.min(row, rows - 1), block % splits, lane, row < rows)
        else:
            yield _Thread(config, row, block % splits, lane)


@dataclass
class _Thread:
    """Writes the statements of one thread, and remembers what that thread has in its registers."""

    config: RowsConfig
    row: Expr
    split: Expr
    lane: Var
    has_own_row: Expr | None = None
    """The condition under which the thread writes results, unless it always does."""
    values: dict[Var, Expr] = field(default_factory=dict)
    registers: dict[Stream, Var] = field(default_factory=dict)

    def hold(self) -> None:
        lanes, size = self.config.problem.lanes, self.config.steps * self.config.problem.lanes
        self.registers = {
            stream: T.alloc_buffer((size,), ir.dtype_of(stream.element), scope="local") for stream in self.config.held
        }
        if self.registers:
            with self._vectors() as (step, first):
                for stream, registers in self.registers.items():
                    self._fetch(stream, first, registers, step * lanes)

    def reduce(self, reduction: Reduction) -> None:
        own = accumulator(reduction)
        with self._vectors() as (step, first), self._elements(reduction.term, step, first) as (_, term):
            T.buffer_store(own, reduction.fold(tirx.BufferLoad(own, [0]), term), [0])
        if (config := self.config).cluster:
            turn = config.problem.reductions.index(reduction)
            self.values[reduction.result] = share_in_cluster(reduction, own, config.splits, config.threads, turn)
        else:
            self.values[reduction.result] = share(reduction, own, self.lane)

    def fold_parts(self, reductions: Sequence[Reduction], parts: dict[Reduction, Var]) -> None:
        for reduction in reductions:
            own = accumulator(reduction)
            with T.serial(self.config.splits) as part:
                value = tirx.BufferLoad(parts[reduction], [self.row, part])
                T.buffer_store(own, reduction.fold(tirx.BufferLoad(own, [0]), value), [0])
            self.values[reduction.result] = tirx.BufferLoad(own, [0])

    def write(self) -> None:
        with nullcontext() if self.has_own_row is None else ir.where([self.has_own_row]):
            self._write()

    def _write(self) -> None:
        problem, output = self.config.problem, self.config.problem.output
        if not problem.writes_rows:
            with ir.where([tirx.EQ(self.lane, 0), tirx.EQ(self.split, 0)]):
                value, *indices = self._at([output.value, *output.indices], tirx.const(0, "int32"))
                T.buffer_store(output.buffer, value, indices)
            return
        with self._vectors() as (step, first):
            results = T.alloc_buffer((problem.lanes,), ir.dtype_of(output.buffer), scope="local")
            with self._elements(output.value, step, first) as (i, value):
                T.buffer_store(results, value, [i])
            with T.vectorized(problem.lanes) as i:
                T.buffer_store(output.buffer, tirx.BufferLoad(results, [i]), self._at(list(output.indices), first + i))

    @contextmanager
    def _vectors(self) -> Iterator[tuple[Expr, Expr]]:
        """Loop over the thread's vectors, and yield each one's number and first column."""
        config, problem = self.config, self.config.problem
        unrolled = config.steps <= _MOST_UNROLLED or self.registers
        with T.unroll(config.steps) if unrolled else T.serial(config.steps, unroll=4) as step:
            vector = (self.split * config.steps + step) * config.threads + self.lane
            with T.If(vector < problem.length // problem.lanes), T.Then():
                yield step, vector * problem.lanes

    @contextmanager
    def _elements(self, expr: Expr, step: Expr, first: Expr) -> Iterator[tuple[Expr, Expr]]:
        """Loop over the lanes of a vector, and yield each lane with the value of `expr` there."""
        lanes, places = self.config.problem.lanes, {}
        for stream in self.config.problem.streams_of(expr):
            if stream in self.registers:
                places[stream.element] = self.registers[stream], step * lanes
            else:
                places[stream.element] = T.alloc_buffer((lanes,), ir.dtype_of(stream.element), scope="local"), 0
                self._fetch(stream, first, *places[stream.element])
        with T.unroll(lanes) as i:
            elements = {
                stream: tirx.BufferLoad(registers, [start + i]) for stream, (registers, start) in places.items()
            }
            yield i, self._at(ir.substitute([expr], elements), first + i)[0]

    def _fetch(self, stream: Stream, first: Expr, registers: Var, start: Expr | int) -> None:
        with T.vectorized(self.config.problem.lanes) as i:
            T.buffer_store(registers, self._at([stream.load], first + i)[0], [start + i])

    def _at(self, parts: Sequence[Expr], column: Expr) -> list[Expr]:
        problem = self.config.problem
        return list(ir.substitute(list(parts), {problem.row: self.row, problem.column: column, **self.values}))
