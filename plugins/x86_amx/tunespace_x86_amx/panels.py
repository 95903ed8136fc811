"""Where a thread finds the tiles of an operand: in its tensor, in a copy that all threads share, or in its own."""

from dataclasses import dataclass
from math import ceil

import tvm.tirx.script.builder as T
from tvm import tirx
from tvm.ir import Expr, Var

from tunespace import kit
from tunespace_x86_amx import tiles
from tunespace_x86_amx.config import IN_PLACE, PRIVATE, SHARED, AmxConfig, Role
from tunespace_x86_amx.packing import Packer
from tunespace_x86_amx.tiles import ROW_BYTES, ROWS, TILE_WORDS

_STEPS_PER_PACKING_TASK = 8  # so that even a single panel is spread over several threads


def shared_copy(config: AmxConfig, role: Role) -> Var:
    """In TVM's IR builder: pack a whole operand on all threads, as `[batch, panel, step]`."""
    problem, side = config.problem, role.side
    packed = tiles.scratch(config.packed_words(role))
    pieces = ceil(problem.steps / _STEPS_PER_PACKING_TASK)
    with T.parallel(problem.batches * side.panels * pieces) as task:
        if side.has_adjacent_lines:  # a thread's tasks follow one another in the tensor
            batch, piece, panel = kit.unravel(task, (problem.batches, pieces, side.panels))
        else:
            batch, panel, piece = kit.unravel(task, (problem.batches, side.panels, pieces))
        first_step = piece * _STEPS_PER_PACKING_TASK
        start = ((batch * side.panels + panel) * problem.steps + first_step) * side.step_words
        packer = Packer(problem, side, role.is_left, batch, T.Bind(side.first_line(panel)))
        packer.pack(packed, start, first_step, tirx.min(_STEPS_PER_PACKING_TASK, problem.steps - first_step))
    return packed


@dataclass(frozen=True)
class Panels:
    """One task's panels of an operand, over one block of K. Panels and steps are counted from their first."""

    config: AmxConfig
    role: Role
    packed: Var | None
    batch: Expr
    first: Expr
    count: Expr
    first_step: Expr
    steps: Expr

    def first_line(self, panel: Expr) -> Expr:
        return self.role.side.first_line(self.first + panel)

    def prepare(self, panel: Expr) -> None:
        """Pack a panel, if the thread has its own copy."""
        if self.role.copy == PRIVATE:
            first_line = T.Bind(self.first_line(panel))
            packer = Packer(self.config.problem, self.role.side, self.role.is_left, self.batch, first_line)
            packer.pack(self.packed, self._offset(panel, 0), self.first_step, self.steps)

    def load(self, panel: Expr, step: Expr, tile: int) -> None:
        """Load the first or second tile of a panel into its register."""
        if self.role.copy == IN_PLACE:
            start, stride = self._in_tensor(panel, step, tile * ROWS, 0), self.role.side.line_bytes or 0
        else:
            start, stride = tiles.address(self.packed, self._offset(panel, step) + tile * TILE_WORDS), ROW_BYTES
        register = (tiles.LEFT if self.role.is_left else tiles.RIGHT)[tile]
        tiles.load(register, start, stride, streaming=not self.role.is_held)

    def prefetch(self, panel: Expr, step: Expr, turn: Expr, turns: int) -> None:
        """Fetch a share of what one step of a panel is read from. The shares of `turns` turns make up the whole."""
        side = self.role.side
        is_across = self.role.copy != SHARED and side.has_adjacent_lines
        cache_lines = self.config.problem.per_step if is_across else side.width
        share = ceil(cache_lines / turns)
        with T.If(turn * share < cache_lines), T.Then():
            for index in (turn * share + offset for offset in range(share)):
                if self.role.copy == SHARED:
                    tiles.prefetch(tiles.address(self.packed, self._offset(panel, step) + index * ROWS))
                else:
                    tiles.prefetch(self._in_tensor(panel, step, *((0, index) if is_across else (index, 0))))

    def _in_tensor(self, panel: Expr, step: Expr, line: Expr | int, k: Expr | int) -> Expr:
        side, first_k = self.role.side, (self.first_step + step) * self.config.problem.per_step
        indices = side.indices(self.batch, self.first_line(panel) + line, first_k + k)
        return tirx.address_of(tirx.BufferLoad(side.view.buffer, indices))

    def _offset(self, panel: Expr, step: Expr | int) -> Expr:
        side = self.role.side
        if self.role.copy == SHARED:
            earlier = (self.batch * side.panels + self.first + panel) * self.config.problem.steps + self.first_step
        else:
            earlier = tirx.const(0, "int32") if self.role.is_held else panel * self.config.depth
        return (earlier + step) * side.step_words
