"""What to try first, or to take when nothing may be measured."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from tunespace.api import Target
from tunespace.search.assignment import Assignment
from tunespace.search.bound_family import Candidate
from tunespace.space.family import Family
from tunespace.space.outcomes import Failure
from tunespace.store.store import Store
from tunespace.workloads.workload import Workload

_SEEDS = 3
_DRAWS = 20  # for a family whose first guesses its postprocessors reject


@dataclass(frozen=True)
class Seed:
    """A recipe that won somewhere else. Only its choices are taken over, and never its time."""

    family: str
    recipe: str
    size_distance: float
    """How far the sizes that it won at are from the workload's; 0 for the same workload."""
    target_distance: int
    """In how many attributes the target that it won on differs."""


def find_seeds(stores: Iterable[Store], workload: Workload, target: Target, families: Sequence[Family]) -> list[Seed]:
    """The winners at the nearest sizes on compatible targets, the nearest first."""
    names, nearest = {family.name for family in families}, attrgetter("size_distance", "target_distance")
    seeds = (seed for store in stores for seed in _winners(store, workload, target) if seed.family in names)
    return sorted(seeds, key=nearest)[:_SEEDS]


def _winners(store: Store, workload: Workload, target: Target) -> Iterator[Seed]:
    ours, related = json.loads(target.key), []
    for distance, key, theirs in store.relatives(workload.fingerprint, *workload.shape_family):
        if _architecture(theirs) == _architecture(ours):
            related.append((distance, sum(ours.get(name) != theirs.get(name) for name in {*ours, *theirs}), key))
    for *distances, key in sorted(related, key=lambda relative: relative[:2])[:_SEEDS]:
        for record in store.fastest(key):
            yield Seed(record.family, store.recipe(key, record.candidate), *distances)  # type: ignore[arg-type]


def _architecture(attributes: Mapping[str, Any]) -> tuple[object, ...]:
    """What compatible targets have in common: their kind, their instruction set, and whose attributes they have."""
    vendors = {name.partition(".")[0] for name in attributes if "." in name}
    return attributes.get("kind"), str(attributes.get("mtriple", "")).partition("-")[0], vendors


def best_guess(assignments: Sequence[Assignment], seed: int, seeds: Sequence[Seed] = ()) -> Candidate | None:
    """In a builder: the first of `seeds` that can be adapted, or else the most promising family's first candidate."""
    first = assignments[0]
    if not first.backend.accepts(first.workload.func, first.bound.family.context.target):
        return None
    in_order = sorted((each.bound for each in assignments), key=lambda each: -each.family.anchor.promise)
    bound = {each.family.name: each for each in in_order}

    def draws() -> Iterator[Candidate | Failure]:
        for each in (each for each in seeds if bound[each.family].size):
            with suppress(ValueError, LookupError, TypeError):  # another version of its plugin may have written it
                yield bound[each.family].adapt(each.recipe)
        for family in bound.values():
            yield from (family.draw(seed, index) for index in range(min(family.size, _DRAWS)))

    return next((drawn for drawn in draws() if isinstance(drawn, Candidate)), None)
