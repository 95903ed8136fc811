"""Decisions for the search to tune, drawn so that every combination of them is a valid tiling."""

from collections.abc import Callable, Sequence
from itertools import product
from math import lcm, prod
from typing import TypeAlias, TypeVar

from tvm.s_tir import Schedule
from tvm.s_tir.schedule import ExprRV

from tunespace.api import Declined

Choice: TypeAlias = ExprRV | int

T = TypeVar("T")

_GUESS_ODDS = 2.0  # how much more often than any other option a guess is drawn


def choose(sch: Schedule, options: Sequence[int], guess: int | None = None) -> Choice:
    """Sample one of `options`, as a decision for the search.

    It tries `guess` first, and draws it a little more often.
    """
    if len(options) == 1:
        return options[0]
    odds = [_GUESS_ODDS if option == guess else 1.0 for option in options]
    decision = options.index(guess) if guess in options else None
    return sch.sample_categorical(list(options), [odd / sum(odds) for odd in odds], decision)


def fit_levels(extent: int, levels: Sequence[Sequence[int]], waste: float = 0.15) -> list[tuple[int, ...]]:
    """Trim the options for each level of a tile until padding `extent` for all of them wastes little.

    A trace samples its decisions independently, after the padding is fixed, so the padded extent has to
    be a multiple of every product of options: of `common_tile(levels)`. Later levels give way first.
    """
    fitted = [sorted(set(level)) for level in levels]
    while -extent % common_tile(fitted) > waste * extent:
        level = max(reversed(fitted), key=lambda level: (len(level) > 1, level[-1]))
        level[:] = level[:-1] or [level[0] // 2]
    return [tuple(level) for level in fitted]


def common_tile(levels: Sequence[Sequence[int]]) -> int:
    """The smallest extent that every product of one option from each level divides."""
    return prod(lcm(*level) for level in levels)


def tile_sizes(levels: Sequence[Sequence[int]], unit: int = 1) -> list[int]:
    """Every size that a tile with these options can have, where the smallest level counts in `unit`s."""
    return sorted({unit * prod(factors) for factors in product(*levels)})


def sketch_each(
    sch: Schedule, options: Sequence[T], schedule: Callable[[Schedule, T], Declined | None]
) -> list[Schedule] | Declined:
    """One sketch for each option, made by running `schedule` on a copy of `sch`; or else the first refusal."""
    sketches = []
    for option in options:
        sketches.append(sch.copy())
        if (declined := schedule(sketches[-1], option)) is not None:
            return declined
    return sketches
