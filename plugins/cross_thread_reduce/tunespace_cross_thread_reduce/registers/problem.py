"""Recognise a function as reductions along rows, and elementwise work on each row with their results."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from math import prod

import tvm
import tvm_ffi
from tvm import s_tir, tirx
from tvm.ir import Call, Expr, TensorLoad, Var

from tunespace.api import Declined
from tunespace.kit import Axis, analyzer_over, common_divisor, inlined_blocks, ir, unravel

_VECTOR_BYTES = 16
_FOLDS = (tirx.Add, tirx.Max, tirx.Min)


@dataclass(frozen=True, eq=False)
class Reduction:
    result: Var
    """The variable that stands for the row's result in later expressions."""
    fold: type
    start: Expr
    term: Expr


@dataclass(frozen=True, eq=False)
class Stream:
    """A tensor's elements along a row. `element` stands for the one at the current column."""

    element: Var
    load: TensorLoad


@dataclass(frozen=True, eq=False)
class RowProblem:
    """Reductions along rows, in expressions of `row`, `column`, the streams' elements and the reductions' results."""

    row: Var
    column: Var
    rows: int
    length: int
    lanes: int
    """The most consecutive elements that every stream, and the output, can move at once."""
    streams: list[Stream]
    reductions: list[Reduction]
    output: tirx.BufferStore
    parameters: list[Var]

    @property
    def writes_rows(self) -> bool:
        return self.column in ir.variables(list(self.output.indices))

    def streams_of(self, expr: Expr) -> list[Stream]:
        return [stream for stream in self.streams if stream.element in ir.variables([expr])]


def find_rows(func: tirx.PrimFunc) -> RowProblem | Declined:
    """Describe a function as work on rows that are contiguous in memory, or say why it is none."""
    if isinstance(problem := _read(func), Declined):
        return problem
    accesses = [(stream.load.source, stream.load.indices) for stream in problem.streams]
    accesses += [(problem.output.buffer, problem.output.indices)] if problem.writes_rows else []
    if not problem.streams or not all(_runs_along(access, problem.column, problem.length) for access in accesses):
        return Declined("its rows are not contiguous in memory")
    return replace(problem, lanes=common_divisor(problem.length, _widest(tensor for tensor, _ in accesses)))


def find_strided(func: tirx.PrimFunc) -> RowProblem | Declined:
    """Describe a function as one reduction over an outer axis, as a sum of a matrix's columns is, or say why it is
    none.
    """
    if isinstance(problem := _read(func), Declined):
        return problem
    if len(problem.reductions) > 1 or problem.writes_rows:
        return Declined("is not one reduction with one result for each row")
    loads = [stream.load for stream in problem.streams if problem.row in ir.variables([stream.load])]
    if not loads or not all(_runs_across(load, problem) for load in loads):
        return Declined("the axis that it keeps is not the last in memory")
    widths = (ir.shape_of(load.source)[-1] for load in loads)
    return replace(problem, lanes=common_divisor(_widest(load.source for load in loads), *widths))


def _read(func: tirx.PrimFunc) -> RowProblem | Declined:
    if isinstance(blocks := inlined_blocks(func), Declined):
        return blocks
    sums = [block for block in blocks if any(a.iter_type == tirx.IterVar.CommReduce for a in block.iter_vars)]
    if not sums:
        return Declined("has no reduction")
    row_extents, (length, *more) = ([ir.integer(a.dom.extent) for a in group] or [1] for group in _axes(sums[0]))
    if more or length == 1:
        return Declined("does not reduce along exactly one axis")
    reader = _Reader([extent for extent in row_extents if extent != 1], length, func)
    for block in sums:
        if (declined := reader.add_reduction(block)) is not None:
            return declined
    output = reader.output(blocks[-1])
    if isinstance(output, Declined):
        return output
    parts = reader.streams, reader.reductions, output
    return RowProblem(reader.row, reader.column, prod(row_extents), length, 1, *parts, list(func.params))


def _widest(buffers: Iterable[Var]) -> int:
    return _VECTOR_BYTES // max(ir.bytes_of(ir.dtype_of(buffer)) for buffer in buffers)


def _axes(block: s_tir.SBlock) -> tuple[list[tirx.IterVar], list[tirx.IterVar]]:
    """The axes that a block keeps and those that it reduces, without any of extent 1."""
    moving = [axis for axis in block.iter_vars if ir.integer(axis.dom.extent) != 1]
    kept = [axis for axis in moving if axis.iter_type == axis.DataPar]
    return kept, [axis for axis in moving if axis.iter_type != axis.DataPar]


def _runs_along(access: tuple[Var, Sequence[Expr]], column: Var, length: int) -> bool:
    buffer, (*outer, last) = access
    is_column = tvm.sym.Analyzer().can_prove_equal(last, column.astype(ir.dtype_of(last)))
    whole = is_column and ir.shape_of(buffer)[-1] == length
    return whole and column not in ir.variables(outer) and not ir.loads(outer) and not buffer.strides


def _runs_across(load: TensorLoad, problem: RowProblem) -> bool:
    width = ir.shape_of(load.source)[-1]
    if problem.rows % width or load.source.strides or ir.loads(list(load.indices)):
        return False
    run, place = Var("run", "int32"), Var("place", "int32")
    analyzer = analyzer_over([Axis(run, problem.rows // width), Axis(place, width)])
    *outer, last = map(analyzer.simplify, ir.substitute(list(load.indices), {problem.row: run * width + place}))
    return analyzer.can_prove_equal(last, place.astype(ir.dtype_of(last))) and place not in ir.variables(outer)


class _Reader:
    def __init__(self, row_extents: list[int], length: int, func: tirx.PrimFunc) -> None:
        self.row, self.column = Var("row", "int32"), Var("column", "int32")
        self.streams: list[Stream] = []
        self.reductions: list[Reduction] = []
        self._extents, self._length, self._parameters = row_extents, length, list(func.params)
        self._results: dict[Var, tuple[Var, list[Expr]]] = {}

    def add_reduction(self, block: s_tir.SBlock) -> Declined | None:
        store, (kept, reduced) = block.body, _axes(block)
        if not isinstance(store, tirx.BufferStore) or not isinstance(store.value, _FOLDS) or block.init is None:
            return Declined(f"block {block.name_hint} is no sum, maximum or minimum from a start of its own")
        own, start = tirx.BufferLoad(store.buffer, store.indices), block.init.value
        is_sum = isinstance(store.value, tirx.Add)
        neutral = ir.is_zero(start) if is_sum else isinstance(start, tirx.IntImm | tirx.FloatImm)
        if not neutral or not tvm_ffi.structural_equal(store.value.a, own) or ir.bytes_of(ir.dtype_of(own)) != 4:
            return Declined(f"block {block.name_hint} does not fold 32-bit values from a neutral start")
        if isinstance(parts := self._renamed(block, kept, reduced, [store.value.b, *store.indices]), Declined):
            return parts
        if isinstance(term := self._with_names(parts[0]), Declined):
            return term
        self.reductions.append(Reduction(Var("result", ir.dtype_of(own)), type(store.value), start, term))
        self._results[store.buffer] = self.reductions[-1].result, parts[1:]
        return None

    def output(self, block: s_tir.SBlock) -> tirx.BufferStore | Declined:
        store, (kept, reduced) = block.body, _axes(block)
        if reduced:
            return tirx.BufferStore(store.buffer, *self._results[store.buffer])
        rows = len(self._extents)
        if isinstance(parts := self._renamed(block, kept[:rows], kept[rows:], [store.value, *store.indices]), Declined):
            return parts
        value = self._with_names(parts[0])
        return value if isinstance(value, Declined) else tirx.BufferStore(store.buffer, value, parts[1:])

    def _renamed(
        self, block: s_tir.SBlock, rows: list[tirx.IterVar], columns: list[tirx.IterVar], parts: list[Expr]
    ) -> list[Expr] | Declined:
        shape = [ir.integer(row.dom.extent) for row in rows], [ir.integer(axis.dom.extent) for axis in columns]
        if shape[0] != self._extents or shape[1] not in ([self._length], []):
            return Declined(f"block {block.name_hint} has other rows than the first reduction")
        values = {axis.var: tirx.const(0, "int32") for axis in block.iter_vars}
        values |= {axis.var: self.column for axis in columns}
        values |= zip((axis.var for axis in rows), unravel(self.row, self._extents, wrap=True), strict=True)
        return list(ir.substitute_cast(parts, values))

    def _with_names(self, value: Expr) -> Expr | Declined:
        """An expression with variables in place of the streams' elements and of the row's results."""
        if any(ir.is_branch(call) and ir.loads(list(call.args[1:])) for call in ir.find_all([value], Call)):
            return Declined("it reads under a condition")
        strays = []

        def name(load: TensorLoad) -> Expr:
            if load.source in self._results:
                result, indices = self._results[load.source]
                if not all(map(tvm.sym.Analyzer().can_prove_equal, load.indices, indices)):
                    strays.append(load)
                return result
            if load.source not in self._parameters:
                strays.append(load)
            if self.column not in ir.variables(list(load.indices)):
                return load
            if not any(tvm_ffi.structural_equal(stream.load, load) for stream in self.streams):
                self.streams.append(Stream(Var("element", ir.dtype_of(load)), load))
            return next(stream.element for stream in self.streams if tvm_ffi.structural_equal(stream.load, load))

        named = tvm_ffi.structural_map([value], (TensorLoad, name))[0]
        return Declined("it reads results of other rows than its own") if strays else named
