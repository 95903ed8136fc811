"""One workload's part of a search: its families, its records, and who gets its next trials."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import cached_property
from heapq import nsmallest
from math import inf, sqrt
from operator import attrgetter

from tunespace.api import Binary
from tunespace.search.bound_family import Candidate
from tunespace.search.builds import Builds
from tunespace.search.sampler import faults_of, reasons_of
from tunespace.search.strategy import Strategy
from tunespace.store.records import Key, Record
from tunespace.workloads.workload import Workload

_SHARPNESS = 4  # a family half as fast as the best gets a sixteenth of its trials
_LEAST_SHARE = 0.01  # so that no family is given up for good
_FAILURE_DECAY = 0.7  # a family without a valid record keeps this much of its share after each failure
_GAIN = 0.01  # a new best has to be this much faster to count as progress
_USUAL_BUILD_SECONDS = 2.0


@dataclass(eq=False)
class Task:
    workload: Workload
    weight: float
    key: Key
    strategies: list[Strategy]
    build_reference: Callable[[], Future[Binary]]
    known: set[str] = field(default_factory=set)
    """The ids of the candidates that are stored, on their way, or duplicates of another's code."""
    codes: set[str] = field(default_factory=set)
    """The digests of the programs that have been measured, or are being measured."""
    records: list[Record] = field(default_factory=list)
    """The records that count for this search, stored or new, in order."""
    doubted: list[Candidate] = field(default_factory=list)
    """Stored candidates whose code may have changed since, the best first. They count once they are built again."""
    earlier: dict[str, list[Record]] = field(default_factory=dict)
    """The stored records of those candidates, the latest last."""
    lost: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """By family: why each of the doubted candidates that had a time no longer builds."""
    mended: list[Strategy] = field(default_factory=list)
    """The families that have no record here, and whose plugin has changed since the task was last tuned."""
    new_trials: int = 0
    obstacle: str = ""
    """Why none of the task's candidates can be checked; empty if they can."""
    binaries: dict[str, Binary] = field(default_factory=dict)
    """The binaries of this run's fastest candidates, by candidate."""
    _credit: defaultdict[Strategy, float] = field(default_factory=lambda: defaultdict(float))

    def add(self, record: Record) -> None:
        self.records.append(record)
        self.codes.add(record.code)
        self.strategy(record.family).records.append(record)

    def add_new(self, record: Record, binary: Binary | None, finalists: int) -> None:
        """Add a record of this run."""
        self.new_trials += 1
        self.add_built(record, binary, finalists)

    def add_built(self, record: Record, binary: Binary | None, finalists: int) -> None:
        """Add a record, and keep its binary for as long as the record could reach the finals."""
        self.add(record)
        if binary is not None:
            self.binaries[record.candidate] = binary
            leaders = {leader.candidate for leader in self.fastest(finalists)}
            self.binaries = {candidate: kept for candidate, kept in self.binaries.items() if candidate in leaders}

    def amend(self, changed: Sequence[Record]) -> None:
        newer = {record.candidate: record for record in changed}
        for records in (self.records, *(strategy.records for strategy in self.strategies)):
            records[:] = [newer.get(record.candidate, record) for record in records]

    def hint(self, family: str, recipe: str, rank: int) -> None:
        """Have a family start with whatever is most like `recipe`, before any family with a later `rank` or none."""
        (strategy := self.strategy(family)).hint(recipe)
        self._credit[strategy] = max(self._credit[strategy], 1 / (1 + rank))

    def strategy(self, family: str) -> Strategy:
        return next(strategy for strategy in self.strategies if strategy.family.name == family)

    def fastest(self, count: int) -> list[Record]:
        return nsmallest(count, (record for record in self.records if record.seconds is not None), attrgetter("rank"))

    @cached_property
    def reference(self) -> Future[Binary]:
        """The reference that candidates are checked against. It is not built until a candidate needs it."""
        return self.build_reference()

    @property
    def pending(self) -> int:
        return sum(strategy.pending for strategy in self.strategies)

    @property
    def trials(self) -> int:
        """The number of trials that are measured or on their way."""
        return len(self.records) + self.pending

    @property
    def needs_finals(self) -> bool:
        return any(record.standing != "finalist" or self.new_trials for record in self.fastest(1))

    @property
    def best(self) -> float:
        return next((record.rank[1] for record in self.fastest(1)), inf)

    @property
    def is_spent(self) -> bool:
        return bool(self.obstacle) or all(strategy.is_spent for strategy in self.strategies)

    @property
    def trials_since_gain(self) -> int:
        best, since = inf, 0
        for record in self.records:
            since += 1
            if record.seconds is not None and record.seconds < best * (1 - _GAIN):
                best, since = record.seconds, 0
        return since

    @property
    def expected_gain(self) -> float:
        """An estimate of the weighted seconds that the next trial may save.

        It falls with each trial that gains nothing.
        """
        return self.weight * self.best / (self.trials + self.trials_since_gain + 1)

    def share(self, batch: int, builds: Builds) -> list[tuple[Strategy, int]]:
        """Divide a batch among the families, by their results so far. Fractions carry over to later batches."""
        active = [strategy for strategy in self.strategies if not strategy.is_spent]
        sharing = any(strategy.sampler.survey.build_cost is None for strategy in active)
        weights = {strategy: self._weight(strategy, active) for strategy in active}
        room = {strategy: _room(strategy, builds, sharing=sharing) for strategy in active}
        counts: Counter[Strategy] = Counter()
        while counts.total() < batch and (wanting := [each for each in active if counts[each] < room[each]]):
            for strategy in wanting:
                self._credit[strategy] += weights[strategy] / sum(weights[rival] for rival in wanting)
            chosen = max(wanting, key=self._credit.__getitem__)
            self._credit[chosen] -= 1
            counts[chosen] += 1
        return list(counts.items())

    def _weight(self, strategy: Strategy, active: Sequence[Strategy]) -> float:
        if strategy.best == inf:  # untried, or failing so far
            return max(_LEAST_SHARE, _FAILURE_DECAY ** len(strategy.records))
        cost = strategy.sampler.survey.build_cost
        slowness = 1.0 if cost is None else sqrt(max(1.0, cost.seconds / _USUAL_BUILD_SECONDS))
        return max(_LEAST_SHARE, (min(rival.best for rival in active) / strategy.best) ** _SHARPNESS) / slowness

    def reasons(self) -> list[str]:
        """Why the task has no valid schedule, the commonest reason first."""
        samplers = [strategy.sampler for strategy in self.strategies]
        faults = [fault.message for fault in faults_of(samplers)]
        return [self.obstacle] if self.obstacle else faults + reasons_of(samplers, self.records)


def _room(strategy: Strategy, builds: Builds, *, sharing: bool) -> float:
    survey = strategy.sampler.survey
    room = inf if survey.build_cost is None else builds.room(survey.build_cost, sharing=sharing)
    return min(room, 1 - strategy.pending) if survey.stop_at_first_valid else room
