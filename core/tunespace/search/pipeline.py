"""The candidates that are on their way from a builder to the store.

    BUILDING --> MEASURING --> recorded, with its time or its failure
        |            `--> dropped, if the task's reference cannot run
        `--> dropped, if the same code has been measured already, in this run or for a stored record

A built candidate stays in BUILDING until a device is free. One that is still there when the time is up is never
recorded.
"""

import warnings
from collections.abc import Callable, Container
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

from tunespace.api import Binary
from tunespace.measure.runner import CannotRun
from tunespace.measure.site import Site
from tunespace.search import jobs
from tunespace.search.bound_family import Candidate
from tunespace.search.budget import Budget
from tunespace.search.builds import Builds
from tunespace.search.strategy import Strategy
from tunespace.search.task import Task
from tunespace.search.trials import measure
from tunespace.space.given import HAND_WRITTEN
from tunespace.space.outcomes import Failure
from tunespace.space.space import Space
from tunespace.store.records import Record
from tunespace.store.store import Store

Observer = Callable[[Task, Record | None], None]
"""Is told of each record once it is committed, and of each task, with None, as it takes in stored records."""


class Stage(Enum):
    BUILDING = auto()
    MEASURING = auto()


@dataclass(eq=False)
class Trial:
    task: Task
    candidate: Candidate
    stage: Stage
    future: Future[Any]
    """The work of its stage, which gives a binary or a failure, and then a record."""
    binary: Binary | None = None

    @property
    def strategy(self) -> Strategy:
        return self.task.strategy(self.candidate.family)


class Pipeline:
    def __init__(self, space: Space, site: Site, store: Store, budget: Budget, observer: Observer) -> None:
        self.builds = Builds(site.builders, budget.options.build_timeout)
        self._space, self._site, self._store, self._budget, self._observer = space, site, store, budget, observer
        self._trials: list[Trial] = []

    def futures(self, stage: Stage) -> list[Future[Any]]:
        return [trial.future for trial in self._trials if trial.stage is stage]

    def start(self, task: Task, candidate: Candidate) -> None:
        strategy = task.strategy(candidate.family)
        build = self.builds.submit(strategy.sampler.assignment, candidate.recipe, strategy.sampler.survey.build_cost)
        self._trials.append(Trial(task, candidate, Stage.BUILDING, build))
        strategy.pending += 1

    def advance(self, still_building: int, ignoring: Container[object] = ()) -> None:
        """Move trials on until none is being measured, and at most `still_building` that count are building."""
        while True:
            building, measuring = self.futures(Stage.BUILDING), self.futures(Stage.MEASURING)
            has_device = self._budget.has_time and len(measuring) < self._site.devices.count
            if has_device and (trial := self._first_done(Stage.BUILDING)):
                self._leave_building(trial)
            elif trial := self._first_done(Stage.MEASURING):
                self._leave_measuring(trial)
            elif measuring:
                wait(measuring + building if has_device else measuring, None, FIRST_COMPLETED)
                self._budget.charge("measuring")
            elif has_device and sum(future not in ignoring for future in building) > still_building:
                wait(building, self._budget.seconds_left, FIRST_COMPLETED)
                self._budget.charge("building")
            else:
                return

    def advance_by_one(self) -> None:
        """Move trials on until one builder has become free."""
        self.advance(max(0, len(self.futures(Stage.BUILDING)) - 1))

    def _first_done(self, stage: Stage) -> Trial | None:
        return next((trial for trial in self._trials if trial.stage is stage and trial.future.done()), None)

    def _leave_building(self, trial: Trial) -> None:
        task, built = trial.task, jobs.built(trial.future, trial.strategy.family.anchor.name)
        if self._settles_doubt(task, trial.candidate, built):
            self._remove(trial)
            return
        if isinstance(built, Binary):
            if built.digest in task.codes or task.obstacle:
                self._remove(trial)
                return
            task.codes.add(built.digest)
            trial.binary = built
        record = Record(trial.candidate.id, trial.candidate.family, self._space.hash, "ok")
        trial.stage, trial.future = Stage.MEASURING, measure(task, record, built, self._site)

    def _settles_doubt(self, task: Task, candidate: Candidate, built: Binary | Failure) -> bool:
        """Deal with a doubted candidate that need not be measured: its code is as it was, or it no longer builds."""
        if (earlier := task.earlier.pop(candidate.id, None)) is None:
            return False
        if isinstance(built, Binary):
            same = [record for record in earlier if record.code == built.digest]
        else:
            same = [record for record in earlier[-1:] if not record.code and record.reason == built.reason]
        if same:
            record = replace(same[-1], space=self._space.hash)
            if record != earlier[-1]:
                self._store.add_latest(task.key, record, candidate.recipe)
            task.add_built(record, built if isinstance(built, Binary) else None, self._budget.options.finalists)
            self._observer(task, None)
        elif isinstance(built, Failure):
            task.known.discard(candidate.id)  # if its family still offers it, it is a trial like any other
            if any(record.seconds for record in earlier[-1:]):
                task.lost[candidate.family].append(built.reason)
        return bool(same) or isinstance(built, Failure)

    def _leave_measuring(self, trial: Trial) -> None:
        self._remove(trial)
        task = trial.task
        if isinstance(error := trial.future.exception(), CannotRun) and len(self._budget.tasks) > 1:
            task.obstacle = str(error)  # the other tasks go on
            return
        record = replace(trial.future.result(), elapsed=self._budget.elapsed)
        self._store.add_latest(task.key, record, trial.candidate.recipe)
        task.add_new(record, trial.binary, self._budget.options.finalists)
        if record.family == HAND_WRITTEN and record.outcome != "ok":
            warnings.warn(f"the hand-written schedule of {task.workload.name} fails: {record.reason}", stacklevel=1)
        self._observer(task, record)

    def _remove(self, trial: Trial) -> None:
        self._trials.remove(trial)
        trial.strategy.pending -= 1
