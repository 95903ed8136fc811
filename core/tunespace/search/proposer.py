"""Which of a family's candidates to measure next."""

import random
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from math import ceil, inf

from tunespace.api import KernelRule
from tunespace.families import Candidate, Failure
from tunespace.search import jobs
from tunespace.search.cost_model import Features
from tunespace.search.evolution import Island
from tunespace.search.options import SearchOptions
from tunespace.search.sampler import RULE_TIMEOUT, Sampler
from tunespace.store import Record
from tunespace.workers import Pool, WorkerError

Ranking = list[tuple[float, Candidate]]

_LEARN_AFTER = 8  # valid records; with fewer, the model knows less than the family's own guesses
_KNOBS_LEARN_AFTER = 16
_LEAST_ISLAND = 4
_TRAINING_SET = 256  # the fastest half and the latest half, so that a trial costs the same however many came before


class Proposer:
    """It samples until there is something to learn from, and then asks the cost model."""

    def __init__(
        self, sampler: Sampler, pool: Pool, options: SearchOptions, seed: int, recipe_of: Callable[[str], str]
    ) -> None:
        self.sampler = sampler
        self.records: list[Record] = []
        self.pending = 0
        """Candidates that are being built or measured."""
        self._pool, self._options, self._recipe_of = pool, options, recipe_of
        self._rng = random.Random(f"{seed}/{sampler.family.name}")
        self._features: dict[str, Future[Features]] = {}
        self._rankings: list[Future[Ranking]] = []
        self._explore = 0.0
        self._hints: list[Future[Candidate | Failure]] = []

    @property
    def best(self) -> float:
        return min((x.seconds for x in self.records if x.seconds is not None), default=inf)

    @property
    def is_spent(self) -> bool:
        return self.sampler.is_spent or (self.sampler.survey.stop_at_first_valid and self.best < inf)

    def hint(self, recipe: str) -> None:
        """Start with whatever is most like `recipe`, which was fastest at other sizes."""
        self._hints.append(self._pool.submit(RULE_TIMEOUT, jobs.adapt, self.sampler.assignment, recipe))

    def first(self, known: set[str]) -> list[Candidate]:
        """The family's own first guess, unless it is `known`, to which it is added."""
        fresh = [x for x in self.sampler.take(1) if x.id not in known]
        known.update(x.id for x in fresh)
        return fresh

    def request(self, count: int, batch: int, known: set[str]) -> None:
        """Start the work behind `propose`, so that families work side by side."""
        valid = [x for x in self.records if x.seconds is not None]
        survey = self.sampler.survey
        crowded = survey.is_enumerated and survey.size - len(self.records) <= 2 * count
        if isinstance(self.sampler.family.anchor, KernelRule):
            if len(valid) >= _KNOBS_LEARN_AFTER:
                times = {x.candidate: x.seconds for x in _worth_learning_from(valid)}
                self._rankings = [
                    self._pool.submit(RULE_TIMEOUT, jobs.rank_knobs, self.sampler.assignment, times, known, count)
                ]
        elif len(valid) >= _LEARN_AFTER and count > 1 and not crowded:
            self._rankings = self._evolve(valid, ceil((self._options.population or 3 * batch) * count / batch))
        if not self._rankings:
            self.sampler.request(count)

    def propose(self, count: int, known: set[str]) -> list[Candidate]:
        """Up to `count` candidates that are not `known`, to which they are added."""
        hints = [x.result() for x in self._hints if x.exception() is None]
        ranking: Ranking = [(-inf, x) for x in hints if isinstance(x, Candidate)]
        for future in self._rankings:
            try:
                ranking += future.result()
            except WorkerError as error:
                warnings.warn(f"family {self.sampler.family.name} goes on by sampling: {error.reason}", stacklevel=1)
        self._explore += count * self._options.eps_greedy * bool(self._rankings)
        self._rankings = []
        at_random = min(count, int(self._explore))
        self._explore -= at_random
        fresh = {x.id: x for _, x in sorted(ranking, key=lambda x: x[0]) if x.id not in known}
        chosen = list(fresh.values())[: count - at_random]
        known.update(x.id for x in chosen)
        chosen += self.sampler.take(count - len(chosen), known)
        known.update(x.id for x in chosen)
        return chosen

    def _evolve(self, valid: Sequence[Record], population: int) -> list[Future[Ranking]]:
        fastest = sorted(valid, key=lambda x: x.seconds or inf)
        features, seconds = self._training_set(_worth_learning_from(valid))
        if not features:
            return []
        count = max(1, min(self._pool.size, population // _LEAST_ISLAND))
        size = max(_LEAST_ISLAND, ceil(population / count))
        per_island = ceil(size * self._options.init_measured_ratio)
        # Where islands outnumber the good schedules, the best of those are on several.
        parents = [
            (self._recipe_of(x.candidate), x.seconds or inf)
            for x in fastest[: min(count * per_island, max(per_island, len(fastest) // 4))]
        ]
        futures = []
        for index in range(count):
            own = [parents[(index + count * i) % len(parents)] for i in range(min(per_island, len(parents)))]
            least = ceil(self._options.init_min_unmeasured / count)
            island = Island(self._rng.randrange(1, 2**31 - 1), size, least, own, features, seconds)
            timeout = RULE_TIMEOUT + size * (1 + self._options.genetic_iterations) * 5
            futures.append(self._pool.submit(timeout, jobs.evolve, self.sampler.assignment, island, self._options))
        return futures

    def _training_set(self, records: Sequence[Record]) -> tuple[list[Features], list[float]]:
        seconds = {x.candidate: x.seconds or inf for x in records}
        self._features = {
            x: self._features.get(x)
            or self._pool.submit(RULE_TIMEOUT, jobs.features, self.sampler.assignment, self._recipe_of(x))
            for x in seconds
        }
        usable = [x for x, future in self._features.items() if future.exception() is None]
        return [self._features[x].result() for x in usable], [seconds[x] for x in usable]


def _worth_learning_from(valid: Sequence[Record]) -> list[Record]:
    half = _TRAINING_SET // 2
    return [*sorted(valid, key=lambda x: x.seconds or inf)[:half], *valid[-half:]]
