"""What one task reads and writes: some rows of one batch. The problem's own expressions are evaluated only here."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from math import inf, prod

import tvm.tirx.script.builder as T
from tvm import tirx
from tvm.ir import Expr, Var

from tunespace.kit import coordinates, ir
from tunespace_attention.cpu.vectors import Index, element, in_pieces, lanes_from, pieces, scratch
from tunespace_attention.problem import Attention, Tensor

Place = dict[Var, Expr]
"""Values for some of the problem's variables."""

HIDDEN = tirx.const(-inf, "float32")
"""The score of a key that a row does not see."""


def flat(tensor: Tensor) -> Var:
    return T.decl_buffer((prod(ir.shape_of(tensor.buffer)),), tensor.dtype, data=tensor.buffer.data)


def offset_in(tensor: Tensor, place: Place) -> Expr:
    """Where an element lies. An axis that `place` leaves out counts as 0."""
    terms = (place[axis.var] * factor for axis, factor in tensor.layout.factors.items() if axis.var in place)
    return sum(terms, tirx.const(tensor.layout.offset, "int32"))


def value_at(expression: Expr, place: Place) -> Expr:
    return ir.substitute([expression], place)[0]


@dataclass(frozen=True)
class SeenKeys:
    """The keys that a task's rows see."""

    firsts: Var
    ends: Var
    """Like `firsts`, a buffer with a bound for each row."""
    by_any: tuple[Expr, Expr]
    """No row sees a key outside this range."""
    by_all: tuple[Expr, Expr]
    """This range lies within the bounds of every row."""

    @contextmanager
    def blocks(self, size: int) -> Iterator[tuple[Expr, Expr]]:
        """A loop over blocks of the keys that any row sees. It gives each block's first key and its number of keys."""
        first, end = self.by_any
        with T.serial(pieces(tirx.max(end - first, 0), size)) as block:
            start = T.Bind(first + block * size)
            yield start, T.Bind(tirx.min(size, end - start))


@dataclass(frozen=True)
class Task:
    """Consecutive rows of one batch. The heads of one position are neighbours, as they tend to see the same keys."""

    problem: Attention
    batch: Place
    first_row: Expr
    rows: int
    """The number of rows that are computed. Those past the batch's last row repeat it, and are not written."""
    lanes: int

    @property
    def real_rows(self) -> Expr:
        return tirx.min(self.rows, self.problem.group * self.problem.position.extent - self.first_row)

    def place_of(self, row: Expr) -> Place:
        index = self.first_row + tirx.min(row, self.real_rows - 1)
        axes = coordinates((self.problem.position, *self.problem.heads), index, truncate=True)
        return self.batch | {variable: T.Bind(value) for variable, value in axes.items()}

    def copy_queries(self, queries: Var, stride: int) -> None:
        """Copy the queries to `queries[row, depth]`, whose rows are `stride` apart."""
        problem, source = self.problem, flat(self.problem.q)
        with T.serial(self.rows) as row:
            place = self.place_of(row)

            def copy(start: Index, length: int) -> None:
                with lanes_from(start, length) as depth:
                    value = element(source, offset_in(problem.q, place | {problem.depth.var: depth}))
                    T.buffer_store(queries, value, [row * stride + depth])

            in_pieces(problem.depth.extent, self.lanes, copy)

    def seen_keys(self) -> SeenKeys:
        problem, keys = self.problem, self.problem.key.extent
        firsts, ends = scratch(self.rows, "int32"), scratch(self.rows, "int32")
        least_first, most_end, most_first, least_end = (_variable(start) for start in (keys, 0, 0, keys))
        with T.serial(self.rows) as row:
            place = self.place_of(row)
            for bound, bounds, least, most in (
                (problem.mask.first, firsts, least_first, most_first),
                (problem.mask.end, ends, least_end, most_end),
            ):
                T.buffer_store(bounds, value_at(bound, place), [row])
                T.buffer_store(least, tirx.min(element(least, 0), element(bounds, row)), [0])
                T.buffer_store(most, tirx.max(element(most, 0), element(bounds, row)), [0])
        by_any = self._without_padding(_value_of(least_first), _value_of(most_end))
        return SeenKeys(firsts, ends, by_any, (_value_of(most_first), _value_of(least_end)))

    def _without_padding(self, first: Expr, end: Expr) -> tuple[Expr, Expr]:
        """Leave out the keys at both ends of a range that `mask.keys` hides."""
        if self.problem.mask.keys is None:
            return first, end
        first_shown, end_shown = _variable(self.problem.key.extent), _variable(0)
        with T.serial(end - first) as step, ir.where([self.shows(first + step)]):
            T.buffer_store(first_shown, tirx.min(element(first_shown, 0), first + step), [0])
            T.buffer_store(end_shown, first + step + 1, [0])
        return _value_of(first_shown), _value_of(end_shown)

    def shows(self, key: Expr) -> Expr:
        """Whether `mask.keys`, which must be given, holds for a key."""
        return value_at(self.problem.mask.keys, self.batch | {self.problem.key.var: key})

    def score(self, place: Place, key: Expr, product: Expr) -> Expr:
        return value_at(self.problem.score, place | {self.problem.key.var: key, self.problem.product: product})

    def score_along_keys(self, scores: Var, stride: int, first_key: Expr, count: Expr) -> None:
        """Turn the products in `scores[row, key]` into scores. `count` is rounded up to whole vectors."""
        keys, lanes = self.problem.key.extent, self.lanes
        with T.serial(self.rows) as row:
            place = self.place_of(row)
            with T.serial(pieces(count, lanes)) as vector, T.If(first_key + (vector + 1) * lanes <= keys):
                for branch, is_inside in ((T.Then, True), (T.Else, False)):
                    with branch(), lanes_from(vector * lanes, lanes) as step:
                        key = first_key + step if is_inside else tirx.min(first_key + step, keys - 1)
                        index = row * stride + step
                        T.buffer_store(scores, self.score(place, key, element(scores, index)), [index])

    def write_results(self, sums: Var, stride: int, totals: Var, totals_stride: int) -> None:
        """Finish the rows from their weighted sums, `sums[row, column]`, and the totals of their weights."""
        problem, out = self.problem, flat(self.problem.out)
        with T.serial(self.real_rows) as row:
            total = T.Bind(element(totals, row * totals_stride))
            place, reciprocal = self.place_of(row) | {problem.total: total}, T.Bind(tirx.const(1, "float32") / total)

            def write(start: Index, length: int) -> None:
                with lanes_from(start, length) as column:
                    average = element(sums, row * stride + column) * reciprocal
                    here = place | {problem.column.var: column, problem.average: average}
                    T.buffer_store(out, value_at(problem.result, here), [offset_in(problem.out, here)])

            in_pieces(problem.column.extent, self.lanes, write)


def _variable(initial: int) -> Var:
    """An integer that can be assigned to, as a buffer of one element."""
    buffer = T.alloc_buffer((1,), "int32", scope="local")
    T.buffer_store(buffer, tirx.const(initial, "int32"), [0])
    return buffer


def _value_of(variable: Var) -> Expr:
    return T.Bind(element(variable, 0))
