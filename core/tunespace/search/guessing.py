"""What to try first, or to take when nothing may be measured."""

from collections.abc import Collection, Sequence

from tunespace.families import Candidate, Family, open_family
from tunespace.store import Key, Store
from tunespace.workloads import Workload

_NEIGHBOURS = 2
_DRAWS = 20  # for a family whose first guesses its postprocessors reject


def winners_nearby(
    store: Store, key: Key, kin: tuple[str, Sequence[int]], spaces: Collection[str]
) -> list[tuple[str, str]]:
    """The family and recipe of the best record at each of the nearest sizes."""
    nearest = store.neighbours(key, *kin)[:_NEIGHBOURS]
    return [(x.family, store.recipe(other, x.candidate)) for other in nearest for x in store.fastest(other, spaces)]


def best_guess(families: Sequence[Family], workload: Workload, seed: int) -> Candidate | None:
    """Runs in a builder. The first candidate of the most promising family that has one."""
    for family in sorted(families, key=lambda x: -x.anchor.promise):
        opened = open_family(family, workload.func)
        for index in range(min(opened.size, _DRAWS)):
            if isinstance(drawn := opened.draw(seed, index), Candidate):
                return drawn
    return None
