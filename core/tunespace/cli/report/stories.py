"""How each task's search went, in the figures that the page shows."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import inf
from statistics import median

from tunespace.search.sampler import commonest
from tunespace.store.records import Record, Summary

Point = tuple[float, float]


@dataclass(frozen=True)
class Trial:
    record: Record
    at: float
    """Seconds of tuning on its target and device, over all runs."""
    took: float
    """Since the record before it."""


@dataclass(frozen=True)
class FamilyScore:
    name: str
    trials: int
    failed: int
    best: float | None
    typical: float | None


@dataclass(frozen=True)
class TaskStory:
    summary: Summary
    trials: Sequence[Trial]
    code: Mapping[str, str]
    """The winner's texts, by heading."""

    @property
    def weighted(self) -> float:
        return self.summary.weight * (self.summary.best_seconds or 0)

    @property
    def tuning_seconds(self) -> float:
        return sum(x.took for x in self.trials)

    @cached_property
    def winner(self) -> Record | None:
        return min((x.record for x in self.trials if x.record.seconds), key=lambda x: x.rank, default=None)

    @cached_property
    def points(self) -> list[tuple[float, float, str]]:
        """When each valid trial ended, its time, and its family. A lucky first timing does not beat the winner."""
        floor = self.summary.best_seconds or 0
        return [(x.at, max(x.record.seconds, floor), x.record.family) for x in self.trials if x.record.seconds]

    @cached_property
    def gains(self) -> list[Point]:
        gains: list[Point] = []
        for at, seconds, _ in self.points:
            if not gains or seconds < gains[-1][1]:
                gains.append((at, seconds))
        return gains

    @cached_property
    def families(self) -> list[FamilyScore]:
        times: defaultdict[str, list[float]] = defaultdict(list)
        for _, seconds, family in self.points:
            times[family].append(seconds)
        scores = [
            FamilyScore(x, n, n - len(times[x]), min(times[x], default=None), median(times[x]) if times[x] else None)
            for x, n in Counter(x.record.family for x in self.trials).items()
        ]
        return sorted(scores, key=lambda x: x.best or inf)


def total_gains(stories: Sequence[TaskStory]) -> list[Point]:
    """The weighted time of all tasks, from the moment that each has a kernel."""
    events = sorted((at, i, x.summary.weight * seconds) for i, x in enumerate(stories) for at, seconds in x.gains)
    needed, current, total, points = sum(bool(x.gains) for x in stories), dict[int, float](), 0.0, []
    for at, task, seconds in events:
        total += seconds - current.get(task, 0.0)
        current[task] = seconds
        if len(current) == needed:
            points.append((at, total))
    return points


def failures(stories: Sequence[TaskStory], limit: int) -> list[tuple[str, str, int]]:
    """Component, class with reason, and count."""
    records = (x.record for story in stories for x in story.trials if x.record.outcome != "ok")
    return commonest(Counter((x.component, f"{x.outcome}: {x.reason}") for x in records), limit)
