"""The launches of one setting, as a TIR function."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from math import ceil

import tvm.tirx.script.builder as T
from tvm import tirx
from tvm.ir import Expr, Var
from tvm.script.ir_builder import IRBuilder

from tunespace.api import ir
from tunespace_cross_thread_reduce.registers.cluster import share_in_cluster
from tunespace_cross_thread_reduce.registers.pieces import accumulator, share
from tunespace_cross_thread_reduce.registers.problem import Problem, Reduction, Stream

_MOST_UNROLLED = 16


@dataclass(frozen=True)
class Layout:
    problem: Problem
    threads: int
    """Along a row."""
    stacked: int
    """Rows in a block."""
    splits: int
    """Blocks along a row. With several, each reduction is a launch, and the next one folds its parts."""
    cluster: bool
    """Instead, a row's blocks are a cluster, in one launch."""
    hold: bool
    """Keep the row in registers between its uses."""

    @property
    def steps(self) -> int:
        """Vectors that a thread has of a row."""
        return ceil(self.problem.length / (self.splits * self.threads * self.problem.lanes))

    @property
    def launches(self) -> int:
        return 1 if self.splits == 1 or self.cluster else len(self.problem.reductions) + 1

    @property
    def held(self) -> list[Stream]:
        problem = self.problem
        uses = [
            x
            for expr in (*(r.term for r in problem.reductions), problem.output.value)
            for x in problem.streams_of(expr)
        ]
        return [x for x in problem.streams if self.hold and uses.count(x) > 1]


def row_function(layout: Layout, parameters: list[Var]) -> tirx.PrimFunc:
    problem = layout.problem
    with IRBuilder() as builder:
        with T.prim_func(s_tir=True):
            if layout.launches == 1:
                with _launch(layout, layout.splits) as thread:
                    thread.hold()
                    for reduction in problem.reductions:
                        thread.reduce(reduction)
                    thread.write()
            else:
                _in_parts(layout)
        return ir.main_function(parameters, builder.get().body)


def _in_parts(layout: Layout) -> None:
    problem = layout.problem
    parts = {x: T.alloc_buffer((problem.rows, layout.splits), ir.dtype_of(x.result)) for x in problem.reductions}
    for index, reduction in enumerate(problem.reductions):
        with _launch(layout, layout.splits) as thread:
            thread.fold_parts(problem.reductions[:index], parts)
            thread.reduce(reduction)
            with T.If(tirx.EQ(thread.lane, 0)), T.Then():
                T.buffer_store(parts[reduction], thread.values[reduction.result], [thread.row, thread.split])
    with _launch(layout, layout.splits if problem.writes_rows else 1) as thread:
        thread.fold_parts(problem.reductions, parts)
        thread.write()


@contextmanager
def _launch(layout: Layout, splits: int) -> Iterator["_Thread"]:
    with (
        T.launch_thread("clusterCtaIdx.x", splits) if layout.cluster else nullcontext(),
        T.thread_binding(layout.problem.rows // layout.stacked * splits, thread="blockIdx.x") as block,
        T.thread_binding(layout.stacked, thread="threadIdx.y") as place,
        T.thread_binding(layout.threads, thread="threadIdx.x") as lane,
    ):
        yield _Thread(layout, block // splits * layout.stacked + place, block % splits, lane)


@dataclass
class _Thread:
    layout: Layout
    row: Expr
    split: Expr
    lane: Var
    values: dict[Var, Expr] = field(default_factory=dict)
    registers: dict[Stream, Var] = field(default_factory=dict)

    def hold(self) -> None:
        lanes, size = self.layout.problem.lanes, self.layout.steps * self.layout.problem.lanes
        self.registers = {x: T.alloc_buffer((size,), ir.dtype_of(x.element), scope="local") for x in self.layout.held}
        if self.registers:
            with self._vectors() as (step, first):
                for stream, registers in self.registers.items():
                    self._fetch(stream, first, registers, step * lanes)

    def reduce(self, reduction: Reduction) -> None:
        own = accumulator(reduction)
        with self._vectors() as (step, first), self._elements(reduction.term, step, first) as (_, term):
            T.buffer_store(own, reduction.fold(tirx.BufferLoad(own, [0]), term), [0])
        if (layout := self.layout).cluster:
            turn = layout.problem.reductions.index(reduction)
            self.values[reduction.result] = share_in_cluster(reduction, own, layout.splits, layout.threads, turn)
        else:
            self.values[reduction.result] = share(reduction, own, self.lane)

    def fold_parts(self, reductions: Sequence[Reduction], parts: dict[Reduction, Var]) -> None:
        for reduction in reductions:
            own = accumulator(reduction)
            with T.serial(self.layout.splits) as part:
                value = tirx.BufferLoad(parts[reduction], [self.row, part])
                T.buffer_store(own, reduction.fold(tirx.BufferLoad(own, [0]), value), [0])
            self.values[reduction.result] = tirx.BufferLoad(own, [0])

    def write(self) -> None:
        problem, output = self.layout.problem, self.layout.problem.output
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
        """Each of the thread's vectors: its number, and its first column."""
        layout, problem = self.layout, self.layout.problem
        unrolled = layout.steps <= _MOST_UNROLLED or self.registers
        with T.unroll(layout.steps) if unrolled else T.serial(layout.steps, unroll=4) as step:
            vector = (self.split * layout.steps + step) * layout.threads + self.lane
            with T.If(vector < problem.length // problem.lanes), T.Then():
                yield step, vector * problem.lanes

    @contextmanager
    def _elements(self, expr: Expr, step: Expr, first: Expr) -> Iterator[tuple[Expr, Expr]]:
        """Each lane of a vector, and `expr` there."""
        lanes, places = self.layout.problem.lanes, {}
        for stream in self.layout.problem.streams_of(expr):
            if stream in self.registers:
                places[stream.element] = self.registers[stream], step * lanes
            else:
                places[stream.element] = T.alloc_buffer((lanes,), ir.dtype_of(stream.element), scope="local"), 0
                self._fetch(stream, first, *places[stream.element])
        with T.unroll(lanes) as i:
            elements = {x: tirx.BufferLoad(registers, [start + i]) for x, (registers, start) in places.items()}
            yield i, self._at(ir.substitute([expr], elements), first + i)[0]

    def _fetch(self, stream: Stream, first: Expr, registers: Var, start: Expr | int) -> None:
        with T.vectorized(self.layout.problem.lanes) as i:
            T.buffer_store(registers, self._at([stream.load], first + i)[0], [start + i])

    def _at(self, parts: Sequence[Expr], column: Expr) -> list[Expr]:
        problem = self.layout.problem
        return list(ir.substitute(list(parts), {problem.row: self.row, problem.column: column, **self.values}))
