"""Everything that a builder process is asked to do. The fork server imports this module, once."""

from collections.abc import Container, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tunespace.api import Binary, BuildCost
from tunespace.errors import summary
from tunespace.families import Candidate, Failure, KnobFamily, TraceFamily, Verdict
from tunespace.measure import Assignment
from tunespace.search import evolution
from tunespace.search.cost_model import Features, corrected_priors, features_of
from tunespace.search.options import SearchOptions
from tunespace.workers import WorkerError


@dataclass(frozen=True)
class Survey:
    """What a family has to offer for a workload."""

    size: int
    is_enumerated: bool
    verdicts: list[Verdict]
    refusals: Mapping[str, int] = field(default_factory=dict)
    """How many settings a kernel rule's constraint ruled out, by reason."""
    build_cost: BuildCost | None = None
    stop_at_first_valid: bool = False


def survey(assignment: Assignment) -> Survey:
    opened = assignment.opened
    found = Survey(opened.size, opened.is_enumerated, opened.verdicts)
    if isinstance(opened, KnobFamily):
        found = replace(found, refusals=opened.table.refusals)
        if opened.size:
            found = replace(
                found, build_cost=opened.space.build_cost, stop_at_first_valid=opened.space.stop_at_first_valid
            )
    return found


def draw(assignment: Assignment, seed: int, index: int) -> Candidate | Failure:
    return assignment.opened.draw(seed, index)


def adapt(assignment: Assignment, recipe: str) -> Candidate | Failure:
    return assignment.opened.adapt(recipe)


def build(assignment: Assignment, recipe: str) -> Binary | Failure:
    family = assignment.opened.family
    try:
        lowered = assignment.opened.lower(recipe).named(assignment.symbol)
    except Exception as error:
        return Failure("build", family.fault(family.anchor, error), family.anchor.name)
    try:
        return assignment.backend.build(lowered, family.context)
    except Exception as error:
        return Failure("build", summary(error), family.anchor.name)


def built(future: Future[Binary | Failure], component: str) -> Binary | Failure:
    """In the parent: the outcome of a `build`, even if it killed its worker."""
    try:
        return future.result()
    except WorkerError as error:
        return Failure("timeout" if error.kind == "timeout" else "build", f"building it: {error.reason}", component)


def features(assignment: Assignment, recipe: str) -> Features:
    opened = assignment.opened
    assert isinstance(opened, TraceFamily)
    return features_of([opened.schedule(recipe)], opened.family.context.target)[0]


def evolve(assignment: Assignment, island: evolution.Island, options: SearchOptions) -> list[tuple[float, Candidate]]:
    opened = assignment.opened
    assert isinstance(opened, TraceFamily)
    return evolution.evolve(opened, island, options)


def rank_knobs(
    assignment: Assignment, seconds: Mapping[str, float], known: Container[str], count: int
) -> list[tuple[float, Candidate]]:
    """The `count` settings, not `known`, that should be fastest, given `seconds` by candidate id."""
    opened = assignment.opened
    assert isinstance(opened, KnobFamily)
    priors, candidates, knobs = _knob_table(opened)
    measured = [i for i, x in enumerate(candidates) if x.id in seconds]
    if not measured:
        return []
    expected = corrected_priors(knobs, priors, measured, [seconds[candidates[i].id] for i in measured])
    fresh = (i for i in np.argsort(expected, kind="stable") if candidates[i].id not in known)
    return [(float(expected[i]), candidates[i]) for i in islice(fresh, count)]


@lru_cache(maxsize=8)
def _knob_table(opened: KnobFamily) -> tuple[NDArray[Any], list[Candidate], NDArray[Any]]:
    """Each allowed setting's prior, candidate, and place among each knob's values."""
    priors, settings = zip(*opened.table.ranked, strict=True)
    places = [[list(values).index(x[name]) for name, values in opened.space.values.items()] for x in settings]
    return np.array(priors), [opened.candidate_for(x) for x in settings], np.array(places)
