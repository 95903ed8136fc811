"""The keys that a task's rows see, worked out from the mask when the task starts."""

from collections.abc import Iterator
from contextlib import contextmanager

import tvm.tirx.script.builder as T
from tvm import tirx
from tvm.ir import Expr, Var

from tunespace.kit import ir
from tunespace_attention.cpu.task import Task, value_at
from tunespace_attention.cpu.vectors import Register, element, pieces, scratch


class SeenKeys:
    """Its ranges have values once `find` has run."""

    by_any: tuple[Expr, Expr]
    """No row sees a key outside this range."""
    by_all: tuple[Expr, Expr]
    """This range lies within the bounds of every row."""

    def __init__(self, task: Task) -> None:
        self._task, self._mask, self._key = task, task.problem.mask, task.problem.key
        self.firsts, self.ends = scratch(task.rows, "int32"), scratch(task.rows, "int32")
        """The bounds of each row."""

    def find(self) -> None:
        least_first, most_first = self._find_bounds(self._mask.first, self.firsts)
        least_end, most_end = self._find_bounds(self._mask.end, self.ends)
        self.by_any, self.by_all = self._without_padding(least_first, most_end), (most_first, least_end)

    def shows(self, key: Expr) -> Expr:
        """Whether `mask.keys`, which must be given, holds for a key."""
        return value_at(self._mask.keys, self._task.batch | {self._key.var: key})

    @contextmanager
    def blocks(self, size: int) -> Iterator[tuple[Expr, Expr]]:
        """A loop over blocks of the keys that any row sees. It gives each block's first key and its number of keys."""
        first, end = self.by_any
        with T.serial(pieces(tirx.max(end - first, 0), size)) as block:
            start = T.Bind(first + block * size)
            yield start, T.Bind(tirx.min(size, end - start))

    def _find_bounds(self, bound: Expr, bounds: Var) -> tuple[Expr, Expr]:
        """Store one bound of each row in `bounds`, and return the least and the greatest of them."""
        least, most = self._empty_range()
        with T.serial(self._task.rows) as row:
            T.buffer_store(bounds, value_at(bound, self._task.place_of(row)), [row])
            least.set(tirx.min(least.value, element(bounds, row)))
            most.set(tirx.max(most.value, element(bounds, row)))
        return T.Bind(least.value), T.Bind(most.value)

    def _without_padding(self, first: Expr, end: Expr) -> tuple[Expr, Expr]:
        """Leave out the keys at both ends of a range that `mask.keys` hides."""
        if self._mask.keys is None:
            return first, end
        first_shown, end_shown = self._empty_range()
        with T.serial(end - first) as step, ir.where([self.shows(first + step)]):
            first_shown.set(tirx.min(first_shown.value, first + step))
            end_shown.set(first + step + 1)
        return T.Bind(first_shown.value), T.Bind(end_shown.value)

    def _empty_range(self) -> tuple[Register, Register]:
        return Register(ir.expression_of(self._key.extent)), Register(tirx.const(0, "int32"))
