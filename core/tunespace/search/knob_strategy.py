"""The strategy for kernel rules: follow the rule's prior, and then let XGBoost correct it."""

from collections.abc import Container, Mapping, Sequence
from concurrent.futures import Future
from functools import lru_cache
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tunespace.search.assignment import Assignment
from tunespace.search.bound_family import Candidate
from tunespace.search.cost_model import corrected_priors
from tunespace.search.knob_family import KnobFamily
from tunespace.search.sampler import RULE_TIMEOUT
from tunespace.search.strategy import Ranking, Strategy, worth_learning_from
from tunespace.store.records import Record


class KnobStrategy(Strategy):
    learns_after = 16  # a prior is a model of the hardware already, so it takes more records to beat

    def _rank(self, valid: Sequence[Record], count: int, batch: int, known: set[str]) -> list[Future[Ranking]]:
        seconds = {record.candidate: record.seconds for record in worth_learning_from(valid)}
        return [self._pool.submit(RULE_TIMEOUT, _rank_settings, self.sampler.assignment, seconds, known, count)]


def _rank_settings(
    assignment: Assignment[KnobFamily], seconds: Mapping[str, float], known: Container[str], count: int
) -> Ranking:
    """In a builder: the `count` settings that should be fastest and are not `known`, given `seconds` by candidate."""
    priors, candidates, knobs = _table(assignment.bound)
    measured = [index for index, candidate in enumerate(candidates) if candidate.id in seconds]
    if not measured:
        return []
    expected = corrected_priors(knobs, priors, measured, [seconds[candidates[index].id] for index in measured])
    fresh = (index for index in np.argsort(expected, kind="stable") if candidates[index].id not in known)
    return [(float(expected[index]), candidates[index]) for index in islice(fresh, count)]


@lru_cache(maxsize=8)
def _table(bound: KnobFamily) -> tuple[NDArray[Any], list[Candidate], NDArray[Any]]:
    """For each allowed setting: its prior, its candidate, and each knob's position among its values."""
    priors, settings = zip(*bound.table.ranked, strict=True)
    positions = [[list(values).index(knobs[name]) for name, values in bound.space.values.items()] for knobs in settings]
    return np.array(priors), [bound.candidate_for(knobs) for knobs in settings], np.array(positions)
