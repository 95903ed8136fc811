"""Copies a panel of an operand into whole tiles, laid out as `[step, tile, row, word]`.

Values past the end of K, and a convolution's padding, become zeros. Lines that a narrow panel lacks are left as they
are: they reach only sums that are never stored.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from math import gcd

import tvm.tirx.script.builder as T
from tvm import tirx
from tvm.ir import Expr, Var

from tunespace.kit import ir
from tunespace_x86_amx.problem import Side, TileProblem
from tunespace_x86_amx.tiles import ROWS, TILE_WORDS, scratch
from tunespace_x86_amx.transposition import transpose


@dataclass(frozen=True)
class Packer:
    """Packs one panel, as statements for TVM's IR builder."""

    problem: TileProblem
    side: Side
    is_left: bool
    """Whether the panel becomes left tiles, with a line in each row, or right tiles, with a line in each column."""
    batch: Expr
    first_line: Expr

    def pack(self, packed: Var, start: Expr, first_step: Expr, steps: Expr) -> None:
        """Write `steps` steps, from `first_step` on, at `packed[start]`."""
        side = self.side
        reads_across = side.has_adjacent_lines and side.run < self.problem.per_step
        if self.is_left and not reads_across:  # line by line, so that each line's place is worked out once
            with T.serial(side.width) as line, T.serial(steps) as step:
                row = start + step * side.step_words + line * ROWS
                self._in_step(first_step + step, lambda k, is_last: self._copy_line(packed, row, line, k, is_last))
            return
        turned = scratch(TILE_WORDS) if self.is_left == reads_across else None

        def pack_step(k: Expr, is_last: bool) -> None:
            for tile, lines in enumerate(side.tile_lines):
                place = start + step * side.step_words + tile * TILE_WORDS
                buffer, first = (packed, place) if turned is None else (turned, 0)
                if reads_across:
                    with T.serial(ROWS) as row, T.vectorized(lines) as line:
                        word = self._word(tile * ROWS, k + row * self.problem.per_word, is_last, line)
                        T.buffer_store(buffer, word, [first + row * ROWS + line])
                else:
                    with T.serial(lines) as line:
                        self._copy_line(buffer, first + line * ROWS, tile * ROWS + line, k, is_last)
                if turned is not None:
                    transpose(turned, 0, packed, place, ROWS)

        with T.serial(steps) as step:
            self._in_step(first_step + step, pack_step)

    def _in_step(self, step: Expr, write: Callable[[Expr, bool], None]) -> None:
        """Call `write` with a step's first K. A last step that is not full gets code of its own, with the checks."""
        k = step * self.problem.per_step
        if self.problem.k % self.problem.per_step == 0:
            write(k, False)
            return
        with T.If(step < self.problem.steps - 1):
            with T.Then():
                write(k, False)
            with T.Else():
                write(k, True)

    def _copy_line(self, buffer: Var, start: Expr, line: Expr, k: Expr, is_last: bool) -> None:
        """Copy one step of one line to 16 consecutive words, in the longest pieces that lie together in memory."""
        problem, run = self.problem, self.side.run
        piece = problem.per_step if run == problem.k and not is_last else gcd(run, problem.per_step)
        words = max(1, piece // problem.per_word)
        with T.serial(ROWS // words) as index:
            first_k, first = k + index * words * problem.per_word, start + index * words
            if piece < problem.per_word:
                T.buffer_store(buffer, self._word(line, first_k, is_last), [first])
                return
            (*outer, last), checks = self._place(line, first_k, is_last)
            values = tirx.BufferLoad(self.side.view.buffer, [*outer, _lanes(last, piece)])
            value = tirx.reinterpret(_vector("uint32", words), tirx.reinterpret(_vector(self._bits, piece), values))
            T.buffer_store(buffer, _or_zero(value, checks, words), [_lanes(first, words)])

    def _word(self, line: Expr | int, k: Expr, is_last: bool, lane: Expr | int = 0) -> Expr:
        """One word, put together from single values. `lane` counts further lines, where lines are adjacent."""
        parts = []
        for position in range(self.problem.per_word):
            (*outer, last), checks = self._place(line, k + position, is_last)
            bits = tirx.reinterpret(self._bits, tirx.BufferLoad(self.side.view.buffer, [*outer, last + lane]))
            shift = tirx.const(position * 32 // self.problem.per_word, "uint32")
            parts.append(_or_zero(bits.astype("uint32"), checks, 1) << shift)
        return reduce(tirx.bitwise_or, parts)

    def _place(self, line: Expr | int, k: Expr, is_last: bool) -> tuple[list[Expr], list[Expr]]:
        """The indices of a value, and the conditions under which it exists."""
        indices = self.side.indices(self.batch, self.first_line + line, k)
        return indices, [k < self.problem.k] * is_last + self.side.bounds_checks(indices)

    @property
    def _bits(self) -> str:
        """The unsigned type as wide as a value. TVM would turn a bfloat16 that is copied into a float32."""
        return f"uint{8 * ir.bytes_of(self.side.view.dtype)}"


def _vector(dtype: str, lanes: int) -> str:
    return f"{dtype}x{lanes}" if lanes > 1 else dtype


def _lanes(start: Expr, lanes: int) -> Expr:
    return tirx.Ramp(start, tirx.const(1, ir.dtype_of(start)), lanes) if lanes > 1 else start


def _or_zero(words: Expr, checks: list[Expr], lanes: int) -> Expr:
    zero = tirx.Broadcast(tirx.const(0, "uint32"), lanes) if lanes > 1 else tirx.const(0, "uint32")
    return tirx.if_then_else(ir.all_of(checks), words, zero) if checks else words
