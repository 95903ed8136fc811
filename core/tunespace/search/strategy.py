"""Which of a family's candidates to measure next."""

import random
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from math import inf
from operator import itemgetter
from typing import ClassVar

from tunespace.measure.pool import Pool
from tunespace.measure.worker import WorkerError
from tunespace.search import jobs
from tunespace.search.bound_family import Candidate
from tunespace.search.options import SearchOptions
from tunespace.search.sampler import RULE_TIMEOUT, Sampler
from tunespace.space.family import Family
from tunespace.space.outcomes import Failure
from tunespace.store.records import Record

Ranking = list[tuple[float, Candidate]]
"""Candidates, each with an expected cost that is lower for a faster one."""

_TRAINING_SET = 256


class Strategy(ABC):
    """Follows a family's own stream of candidates until there is something to learn from, and then a cost model.

    Each kind of family has a subclass, which says how it learns.
    """

    learns_after: ClassVar[int]
    """The valid records that the cost model needs. With fewer, it knows less than the family's own guesses."""

    def __init__(
        self, sampler: Sampler, pool: Pool, options: SearchOptions, seed: int, recipe_of: Callable[[str], str]
    ) -> None:
        self.sampler = sampler
        self.records: list[Record] = []
        self.pending = 0
        """The number of its candidates that are being built or measured."""
        self._pool, self._options, self._recipe_of = pool, options, recipe_of
        self._rng = random.Random(f"{seed}/{sampler.family.name}")
        self._rankings: list[Future[Ranking]] = []
        self._explore = 0.0
        """Random draws that are owed. The fraction of one carries over to the next batch."""
        self._hints: list[Future[Candidate | Failure]] = []

    @property
    def family(self) -> Family:
        return self.sampler.family

    @property
    def best(self) -> float:
        return min((record.seconds for record in self.records if record.seconds is not None), default=inf)

    @property
    def is_spent(self) -> bool:
        return self.sampler.is_spent or (self.sampler.survey.stop_at_first_valid and self.best < inf)

    def hint(self, recipe: str) -> None:
        """Start with whatever is most like `recipe`, which was fastest at other sizes."""
        self._hints.append(self._pool.submit(RULE_TIMEOUT, jobs.adapt, self.sampler.assignment, recipe))

    def first(self, known: set[str]) -> list[Candidate]:
        """Return the family's own first guess, unless it is in `known`, and add it there."""
        fresh = [candidate for candidate in self.sampler.take(1) if candidate.id not in known]
        known.update(candidate.id for candidate in fresh)
        return fresh

    def request(self, count: int, batch: int, known: set[str]) -> None:
        """Start the work behind `propose`, so that families work side by side. `count` is its share of a `batch`."""
        valid = [record for record in self.records if record.seconds is not None]
        self._rankings = self._rank(valid, count, batch, known) if len(valid) >= self.learns_after else []
        if not self._rankings:
            self.sampler.request(count)

    @abstractmethod
    def _rank(self, valid: Sequence[Record], count: int, batch: int, known: set[str]) -> list[Future[Ranking]]:
        """Start jobs that learn from the `valid` records and rank candidates. With none, the family samples."""

    def propose(self, count: int, known: set[str]) -> list[Candidate]:
        """Return up to `count` candidates that are not in `known`, and add them to it."""
        hints = [hint.result() for hint in self._hints if hint.exception() is None]
        ranking: Ranking = [(-inf, hint) for hint in hints if isinstance(hint, Candidate)]
        for future in self._rankings:
            try:
                ranking += future.result()
            except WorkerError as error:
                warnings.warn(f"family {self.family.name} goes on by sampling: {error.reason}", stacklevel=1)
        self._explore += count * self._options.eps_greedy * bool(self._rankings)
        self._rankings = []
        at_random = min(count, int(self._explore))
        self._explore -= at_random
        ranking.sort(key=itemgetter(0))
        fresh = {candidate.id: candidate for _, candidate in ranking if candidate.id not in known}
        chosen = list(fresh.values())[: count - at_random]
        known.update(candidate.id for candidate in chosen)
        chosen += self.sampler.take(count - len(chosen), known)
        known.update(candidate.id for candidate in chosen)
        return chosen


def worth_learning_from(valid: Sequence[Record]) -> list[Record]:
    """The fastest records and the latest ones, so that a trial costs the same however many came before it."""
    half = _TRAINING_SET // 2
    return [*sorted(valid, key=lambda record: record.seconds or inf)[:half], *valid[-half:]]
