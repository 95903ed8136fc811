"""The search itself."""

import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, replace
from functools import partial
from itertools import zip_longest
from math import inf

from tunespace.api import Binary
from tunespace.families import Candidate, Failure
from tunespace.families.given import HAND_WRITTEN, ScheduleLike, given_family
from tunespace.measure import CannotRun
from tunespace.measure.reference import build_reference
from tunespace.search import jobs
from tunespace.search.budget import next_turn
from tunespace.search.builds import Builds
from tunespace.search.finals import confirm
from tunespace.search.guessing import winners_nearby
from tunespace.search.options import SearchOptions
from tunespace.search.proposer import Proposer
from tunespace.search.provenance import Provenance
from tunespace.search.sampler import Sampler, faults_of
from tunespace.search.task import Task
from tunespace.search.trials import measure
from tunespace.sites import Site
from tunespace.space import Space
from tunespace.space.locks import tools_of
from tunespace.store import Key, Record, Store
from tunespace.workloads import Workload

Observer = Callable[[Task, Record | None], None]
"""Told of each record once it is committed, and of each task, with None, once it is open."""

_FINALS_SECONDS = 0.4  # about what timing one task's finalists takes


@dataclass
class Search:
    space: Space
    site: Site
    store: Store
    options: SearchOptions
    seed: int
    observer: Observer
    started: float

    def __post_init__(self) -> None:
        self.store.add_space(
            self.space.hash, self.space.target.key, {**self.space.description, "noted": tools_of(self.space)}
        )
        self.provenance = Provenance(self.store, self.space)
        self.tasks: list[Task] = []
        self.spent: defaultdict[str, float] = defaultdict(float)
        """Seconds, by what the search was waiting for."""
        self._since = self.started
        self._builds = Builds(self.site.builders, self.options.build_timeout)
        self._building: dict[Future[Binary | Failure], tuple[Task, Candidate]] = {}
        self._measuring: dict[Future[Record], tuple[Task, Candidate, Binary]] = {}

    def open(self, workload: Workload, weight: float, schedule: ScheduleLike | None = None) -> None:
        """Add a task, with whatever the store already knows of it."""
        self.store.add_workload(workload.fingerprint, workload.name, workload.operations, *workload.texts)
        kin = workload.kin
        self.store.describe(workload.fingerprint, weight, *kin)
        space, builders = self.space, self.site.builders
        key = Key(workload.fingerprint, space.target.key, self.site.device)
        families = [
            *space.families,
            *([] if schedule is None else [given_family(HAND_WRITTEN, space.context, schedule)]),
        ]
        samplers = [Sampler(x, workload, space.backend, builders, self.seed) for x in families]
        proposers = [Proposer(x, builders, self.options, self.seed, partial(self.store.recipe, key)) for x in samplers]
        reference = partial(
            builders.submit, self.options.build_timeout, build_reference, workload, space.backend, space.target
        )
        task = Task(workload, weight, key, proposers, reference)
        names, spaces = {x.name for x in families}, self.provenance.allowed_spaces()
        for record in self.store.records(key):
            if record.family in names and record.space in spaces and record.candidate not in task.known:
                task.known.add(record.candidate)
                task.add(record)
        for family, recipe in [] if task.records else winners_nearby(self.store, key, kin, spaces):
            if family in names:
                task.proposer(family).hint(recipe)
        self.tasks.append(task)
        self.observer(task, None)

    def run(self) -> None:
        for task in self.tasks:
            for fault in faults_of([x.sampler for x in task.proposers]):
                warnings.warn(fault, stacklevel=1)
        self._charge("starting")
        for task in self.tasks:  # a user's own schedule is measured whatever is left of the budget
            for proposer in (x for x in task.proposers if x.sampler.family.name == HAND_WRITTEN):
                self._try(task, proposer.first(task.known))
        builders = self.site.builders
        while self._seconds_left > 0:
            if (turn := next_turn(self.tasks, self.options, builders.size)) is not None:
                self._iterate(*turn)
            elif self._building:
                self._collect(until=len(self._building) - 1)
            else:
                break
        if self._seconds_left <= 0:
            wait([x.reference for x in self.tasks if x.needs_finals])
            builders.abandon()  # the time is up for whatever is still being built
        for task in self.tasks:
            confirm(task, self.site, self.store, self.provenance, self.options)
        self._charge("finals")

    def _charge(self, activity: str) -> None:
        before, self._since = self._since, time.monotonic()
        self.spent[activity] += self._since - before

    @property
    def _seconds_left(self) -> float:
        finals = _FINALS_SECONDS * (len(self.tasks) - 1)
        limit = self.options.time or inf
        return max(limit - finals, 0.8 * limit) - (time.monotonic() - self.started)

    @property
    def _timeout(self) -> float | None:
        return None if self.options.time is None else max(0.0, self._seconds_left)

    def _iterate(self, task: Task, size: int) -> None:
        if not (shares := task.share(size, self._builds)):  # its families wait for room to build
            self._collect(until=max(0, len(self._building) - 1))
        for proposer, count in shares:
            proposer.request(count, size, task.known)
        proposed = [proposer.propose(count, task.known) for proposer, count in shares]
        self._charge("proposing")
        self._try(task, [x for turn in zip_longest(*proposed) for x in turn if x is not None])

    def _try(self, task: Task, candidates: Sequence[Candidate]) -> None:
        """Candidates are timed as soon as they are built, except on a CPU that builds, which must be idle."""
        builders, shares_host = self.site.builders, self.site.shares_host
        step = 2 * builders.size if shares_host else max(1, len(candidates))
        for start in range(0, len(candidates), step):
            if self._seconds_left <= 0:
                return
            reference = task.reference
            for candidate in candidates[start : start + step]:
                proposer = task.proposer(candidate.family)
                assignment, cost = proposer.sampler.assignment, proposer.sampler.survey.build_cost
                self._building[self._builds.submit(assignment, candidate.recipe, cost)] = task, candidate
                proposer.pending += 1
            if shares_host:
                builders.drain(self._timeout)
                self._charge("building")
            elif reference.exception() is None:  # the reference runs while the builders work
                self.site.devices.submit(task.workload, reference.result(), lambda _: None)
            # The next batch does not wait for the few candidates that are slow to compile.
            self._collect(0 if shares_host else min(builders.size, len(candidates)) // 3, ignoring=self._builds.slow)

    def _collect(self, until: int, ignoring: Container[object] = ()) -> None:
        """Measure what gets built, until no more than `until` candidates are still building."""
        while True:
            has_room = self._seconds_left > 0 and len(self._measuring) < self.site.devices.count
            if has_room and (built := next((x for x in self._building if x.done()), None)) is not None:
                self._start_measuring(built)
            elif (measured := next((x for x in self._measuring if x.done()), None)) is not None:
                task, candidate, binary = self._measuring.pop(measured)
                if isinstance(error := measured.exception(), CannotRun) and len(self.tasks) > 1:
                    task.obstacle = str(error)  # the other tasks go on
                    task.proposer(candidate.family).pending -= 1
                else:
                    self._record(task, candidate, measured.result(), binary)
            elif self._measuring:
                wait([*self._measuring, *(self._building if has_room else ())], None, FIRST_COMPLETED)
                self._charge("measuring")
            elif has_room and sum(x not in ignoring for x in self._building) > until:
                wait(self._building, self._timeout, FIRST_COMPLETED)
                self._charge("building")
            else:
                return

    def _start_measuring(self, future: Future[Binary | Failure]) -> None:
        task, candidate = self._building.pop(future)
        built = jobs.built(future, task.proposer(candidate.family).sampler.family.anchor.name)
        record = Record(candidate.id, candidate.family, self.space.hash, "ok")
        if isinstance(built, Failure):
            self._record(task, candidate, measure(task, record, built, self.site).result(), None)
        elif built.digest in task.codes or task.obstacle:
            task.proposer(candidate.family).pending -= 1
        else:
            task.codes.add(built.digest)
            self._measuring[measure(task, record, built, self.site)] = task, candidate, built

    def _record(self, task: Task, candidate: Candidate, record: Record, binary: Binary | None) -> None:
        record = replace(record, elapsed=time.monotonic() - self.started)
        self.store.add(task.key, record, candidate.recipe)
        task.add(record)
        task.proposer(candidate.family).pending -= 1
        task.new_trials += 1
        if binary is not None:
            task.binaries[record.candidate] = binary
            leaders = {x.candidate for x in task.fastest(self.options.finalists)}
            task.binaries = {k: v for k, v in task.binaries.items() if k in leaders}
        if record.family == HAND_WRITTEN and record.outcome != "ok":
            warnings.warn(f"the hand-written schedule of {task.workload.name} fails: {record.reason}", stacklevel=1)
        self.observer(task, record)
