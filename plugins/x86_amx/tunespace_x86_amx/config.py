"""One setting of the knobs: how the product is cut up, what is copied, and how long that should take."""

from dataclasses import dataclass
from functools import cached_property
from math import ceil, gcd

from tunespace.api import Declined
from tunespace.kit import Config
from tunespace_x86_amx.problem import PANEL_LINES, Side, TileProblem
from tunespace_x86_amx.tiles import ROWS, WORD_BYTES

IN_PLACE, SHARED, PRIVATE = "none", "shared", "private"

BLOCK_WORDS = PANEL_LINES * PANEL_LINES
"""The sums that two panels give."""

_MOST_TASK_BYTES = 4 << 20
_MOST_SHARED_BYTES = 1 << 30

# The cost model's figures, in cycles unless they say otherwise. They are those of a Sapphire Rapids core.
_L1_BYTES = 32 << 10  # what a held panel can count on keeping
_L2_BYTES = 1280 << 10  # and the streamed panels
_OUTER_BYTES_PER_CYCLE = 8  # from beyond the L2 cache
_FROM_ANOTHER_CORE = 1.25  # the slowdown for data that another core has just written
_PER_PRODUCT = 16  # of two tiles
_PER_LOAD = 22  # of a tile from the L2 cache
_PER_SUMS = 50  # to start and to store a tile of sums
_PER_WAIT = 100  # to put a tile of sums aside until the next block of K
_PER_TRANSPOSITION = 64
_PER_PIECE = 2  # that packing copies
_PER_TASK = 300
_PER_LAUNCH = 10_000  # of a parallel loop
_PANELS_TO_HIDE_A_FETCH = 4  # with fewer streamed panels, prefetches come in bursts that hold up the loads
_MISFIT = 1.08  # the slowdown when prefetching is chosen against that rule
_STRAGGLING = 2  # the tasks' worth of time that a slowed thread keeps the others waiting at the end


@dataclass(frozen=True)
class Role:
    """What a setting does with one operand."""

    side: Side
    copy: str
    splits: int
    """Among how many tasks its panels are divided."""
    is_left: bool
    is_held: bool

    @property
    def most_panels(self) -> int:
        """The most panels that one task has."""
        return ceil(self.side.panels / self.splits)

    @property
    def fewest_panels(self) -> int:
        return self.side.panels // self.splits


@dataclass(frozen=True)
class AmxConfig(Config[TileProblem]):
    left: str
    """The operand, `a` or `b`, that fills the left tiles. If it is `b`, the sums come out transposed."""
    held: str
    """The operand of which one panel at a time stays near the core, while the other's panels stream past it."""
    copy_a: str
    """Whether A is read in place, packed once for all threads, or packed by each thread as it needs it."""
    copy_b: str
    m_panels: int
    """The most panels of A in one task."""
    n_panels: int
    depth: int
    """The steps of K in a block. Between blocks, a task's sums wait in memory."""
    prefetch: bool
    """Whether the next held panel is fetched during the work on this one."""

    @cached_property
    def a(self) -> Role:
        splits = ceil(self.problem.a.panels / self.m_panels)
        return Role(self.problem.a, self.copy_a, splits, self.left == "a", self.held == "a")

    @cached_property
    def b(self) -> Role:
        splits = ceil(self.problem.b.panels / self.n_panels)
        return Role(self.problem.b, self.copy_b, splits, self.left == "b", self.held == "b")

    @property
    def held_and_streamed(self) -> tuple[Role, Role]:
        return (self.a, self.b) if self.held == "a" else (self.b, self.a)

    @property
    def tasks(self) -> int:
        return self.problem.batches * self.a.splits * self.b.splits

    @property
    def depth_blocks(self) -> int:
        return ceil(self.problem.steps / self.depth)

    @property
    def fewest_steps(self) -> int:
        """The steps in the last block of K, which is the shortest."""
        return self.problem.steps - (self.depth_blocks - 1) * self.depth

    @property
    def waiting_words(self) -> int:
        return self.a.most_panels * self.b.most_panels * BLOCK_WORDS if self.depth_blocks > 1 else 0

    def packed_words(self, role: Role) -> int:
        """The size of the shared copy of an operand, or of one thread's."""
        if role.copy == SHARED:
            return self.problem.batches * role.side.panels * self.problem.steps * role.side.step_words
        panels = 0 if role.copy == IN_PLACE else 1 if role.is_held else role.most_panels
        return panels * self.depth * role.side.step_words

    def check(self) -> bool | Declined:
        task_words = self.waiting_words
        for role in (self.a, self.b):
            side = role.side
            is_whole = side.width % ROWS == self.problem.k % self.problem.per_step == 0
            if role.copy == IN_PLACE and not (role.is_left and is_whole and side.line_bytes):
                return Declined("only whole left tiles, of lines that run along K, can be read in place")
            if role.copy == SHARED and self.packed_words(role) * WORD_BYTES > _MOST_SHARED_BYTES:
                return Declined("the shared copy would take too much memory")
            task_words += self.packed_words(role) if role.copy == PRIVATE else 0
        return task_words * WORD_BYTES <= _MOST_TASK_BYTES or Declined("a task's buffers would outgrow the L2 cache")

    def cost(self) -> float:
        """Cycles until the last thread is done."""
        problem, (held, streamed), cores = self.problem, self.held_and_streamed, self.target.cores
        held_tiles, streamed_tiles = (len(role.side.tile_lines) for role in (held, streamed))
        products = held_tiles * streamed_tiles
        stays_in_l1 = self.depth * held.side.step_words * WORD_BYTES <= _L1_BYTES
        step = max(products * _PER_PRODUCT, (streamed_tiles + held_tiles * (not stays_in_l1)) * _PER_LOAD)
        sums = _PER_SUMS + (self.depth_blocks - 1) * _PER_WAIT + self.b.is_left * _PER_TRANSPOSITION
        block = problem.steps * step + products * sums
        task = held.most_panels * (streamed.most_panels * block + self._fetch_cycles(held)) + _PER_TASK

        rounds, once = ceil(self.tasks / cores), 0.0
        refill = streamed.most_panels * self._fetch_cycles(streamed)
        kept_words = streamed.most_panels * self.depth * streamed.side.step_words + self.waiting_words
        if kept_words * WORD_BYTES > _L2_BYTES:
            task += held.most_panels * streamed.most_panels * self._read_cycles(streamed)
        if self.depth_blocks > 1:
            task += refill
        else:
            once += refill * ceil(rounds / held.splits)
        for role in (held, streamed):
            if role.copy == SHARED:
                panel = self._read_cycles(role) + self._pack_cycles(role)
                once += problem.batches * role.side.panels * panel / cores + _PER_LAUNCH
        suits_prefetching = streamed.most_panels >= _PANELS_TO_HIDE_A_FETCH
        return (once + (rounds + _STRAGGLING) * task) * (1 if self.prefetch == suits_prefetching else _MISFIT)

    def _fetch_cycles(self, role: Role) -> float:
        """What it takes a thread to get one panel ready."""
        return self._read_cycles(role) + (self._pack_cycles(role) if role.copy == PRIVATE else 0)

    def _read_cycles(self, role: Role) -> float:
        cycles = self.problem.steps * role.side.step_words * WORD_BYTES / _OUTER_BYTES_PER_CYCLE
        return cycles * (_FROM_ANOTHER_CORE if role.copy == SHARED else 1)

    def _pack_cycles(self, role: Role) -> float:
        side, per_step = role.side, self.problem.per_step
        piece = per_step if side.run == self.problem.k else gcd(side.run, per_step)
        tile = ROWS * _PER_PIECE * (self.problem.per_word if side.has_adjacent_lines else per_step / piece)
        tile += _PER_TRANSPOSITION * (role.is_left == side.has_adjacent_lines)
        return self.problem.steps * len(side.tile_lines) * tile
