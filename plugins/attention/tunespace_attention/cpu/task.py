"""What one task reads and writes: some rows of one batch."""

from dataclasses import dataclass
from math import prod

import tvm.tirx.script.builder as T
from tvm import tirx
from tvm.ir import Expr, Var

from tunespace.kit import coordinates, ir
from tunespace_attention.cpu.vectors import Index, element, in_pieces, lanes_from, pieces
from tunespace_attention.problem import Attention, Tensor

Place = dict[Var, Expr]
"""Values for some of the problem's variables."""


def flat(tensor: Tensor) -> Var:
    return T.decl_buffer((ir.expression_of(prod(ir.shape_of(tensor.buffer))),), tensor.dtype, data=tensor.buffer.data)


def offset_in(tensor: Tensor, place: Place) -> Expr:
    """Where an element lies. An axis that `place` leaves out counts as 0."""
    terms = (place[axis.var] * factor for axis, factor in tensor.layout.factors.items() if axis.var in place)
    return sum(terms, ir.expression_of(tensor.layout.offset))


def value_at(expression: Expr, place: Place) -> Expr:
    return ir.substitute([expression], place)[0]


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
