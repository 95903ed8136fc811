"""What to try first, or to take when nothing may be measured."""

from collections.abc import Collection, Sequence

from tunespace.api import Backend
from tunespace.search.bound_family import Candidate
from tunespace.search.kinds import bind_family
from tunespace.space.family import Family
from tunespace.store.records import Key
from tunespace.store.store import Store
from tunespace.workloads.workload import Workload

_NEIGHBOURS = 2
_DRAWS = 20  # for a family whose first guesses its postprocessors reject


def winners_nearby(store: Store, key: Key, workload: Workload, spaces: Collection[str]) -> list[tuple[str, str]]:
    """The family and recipe of the best record at each of the nearest sizes."""
    nearest = store.neighbours(key, *workload.shape_family)[:_NEIGHBOURS]
    winners = [(other, record) for other in nearest for record in store.fastest(other, spaces)]
    return [(record.family, store.recipe(other, record.candidate)) for other, record in winners]


def best_guess(families: Sequence[Family], workload: Workload, backend: Backend, seed: int) -> Candidate | None:
    """In a builder: the first candidate of the most promising family that has one."""
    if not backend.accepts(workload.func, families[0].context.target):
        return None
    for family in sorted(families, key=lambda family: -family.anchor.promise):
        bound = bind_family(family, workload.func)
        for index in range(min(bound.size, _DRAWS)):
            if isinstance(drawn := bound.draw(seed, index), Candidate):
                return drawn
    return None
