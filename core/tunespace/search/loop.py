"""The search itself."""

import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, replace
from functools import partial
from itertools import zip_longest
from math import inf

from tunespace.api import Binary
from tunespace.errors import TunespaceError
from tunespace.families import Candidate, Failure
from tunespace.measure import Assignment, Runner
from tunespace.measure.reference import build_reference
from tunespace.search import jobs
from tunespace.search.options import SearchOptions
from tunespace.search.proposer import Proposer
from tunespace.search.provenance import Provenance
from tunespace.search.sampler import Sampler, faults_of
from tunespace.search.task import Task
from tunespace.space import Space
from tunespace.space.locks import tools_of
from tunespace.store import Key, Record, Store
from tunespace.workers import Pool, WorkerError
from tunespace.workloads import Workload

Observer = Callable[[Task, Record | None], None]
"""Told of each record once it is committed, and of each task, with None, once it is open."""


@dataclass
class Search:
    space: Space
    device: str
    store: Store
    builders: Pool
    runner: Runner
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
        self._building: dict[Future[Binary | Failure], tuple[Task, Candidate]] = {}

    def open(self, workload: Workload, weight: float) -> None:
        """Add a task, with whatever the store already knows of it."""
        self.store.add_workload(workload.fingerprint, workload.name, workload.operations, workload.text)
        workload = self.provenance.stored_form(workload)
        space, key = self.space, Key(workload.fingerprint, self.space.target.key, self.device)
        samplers = [Sampler(x, workload, space.backend, self.builders, self.seed) for x in space.families]
        recipe_of = partial(self.store.recipe, key)
        proposers = [Proposer(x, self.builders, self.options, self.seed, recipe_of) for x in samplers]
        reference = self.builders.submit(
            self.options.build_timeout, build_reference, workload, space.backend, space.target
        )
        task = Task(workload, weight, key, proposers, reference, set())
        families, spaces = {x.name for x in space.families}, self.provenance.allowed_spaces()
        for record in self.store.records(key):
            if record.family in families and record.space in spaces and record.candidate not in task.known:
                task.known.add(record.candidate)
                task.add(record)
        self.tasks.append(task)
        self.observer(task, None)

    def run(self) -> None:
        for task in self.tasks:
            for fault in faults_of([x.sampler for x in task.proposers]):
                warnings.warn(fault, stacklevel=1)
        while self._seconds_left > 0 and ((turn := self._next_turn()) is not None or self._building):
            if turn is None or any(x is not turn[0] for x, _ in self._building.values()):
                self._collect(until=0)  # the runner holds one workload's reference at a time
            else:
                self._iterate(*turn)
        if self._seconds_left <= 0:
            wait([x.reference for x in self.tasks])
            self.builders.abandon()  # the time is up for whatever is still being built
        for task in self.tasks:
            self._confirm(task)

    @property
    def _seconds_left(self) -> float:
        return (self.options.time or inf) - (time.monotonic() - self.started)

    @property
    def _timeout(self) -> float | None:
        return None if self.options.time is None else max(0.0, self._seconds_left)

    def _trials(self, task: Task) -> int:
        """Measured or on their way."""
        return len(task.records) + sum(x is task for x, _ in self._building.values())

    def _next_turn(self) -> tuple[Task, int] | None:
        """Every task gets a valid schedule before any gets a second batch; then the budget follows the gain."""
        options = self.options
        left = (options.trials or inf) - sum(map(self._trials, self.tasks))
        waiting = [x for x in self.tasks if self._trials(x) < (options.trials_per_task or inf) and not x.is_spent]
        if options.trials is None:
            waiting = [x for x in waiting if x.trials_since_gain < options.patience]
        if left <= 0 or not waiting:
            return None
        size: float = options.batch(self.builders.size)
        if lacking := [x for x in waiting if x.best == inf]:
            task = min(lacking, key=self._trials)
            # A short first batch: the families' own guesses show which of them deserve the rest.
            active = sum(not x.sampler.is_spent for x in task.proposers)
            size = min(size, max(2 * active, self.builders.size), max(1, left / len(lacking)))
        else:
            task = max(waiting, key=lambda x: x.expected_gain)
        return task, int(min(size, left, (options.trials_per_task or inf) - self._trials(task)))

    def _iterate(self, task: Task, size: int) -> None:
        shares = task.share(size)
        for proposer, count in shares:
            proposer.request(count, size, task.known)
        proposed = [proposer.propose(count, task.known) for proposer, count in shares]
        candidates = [x for turn in zip_longest(*proposed) for x in turn if x is not None]
        # Candidates are timed as soon as they are built, except on this CPU, where builders must be idle.
        shares_host = self.space.backend.shares_host
        step = 2 * self.builders.size if shares_host else max(1, len(candidates))
        for start in range(0, len(candidates), step):
            if self._seconds_left <= 0:
                return
            for candidate in candidates[start : start + step]:
                assignment = task.proposer(candidate.family).sampler.assignment
                self._building[self._submit_build(assignment, candidate.recipe)] = task, candidate
            if shares_host:
                self.builders.drain(self._timeout)
            else:
                self._load(task)  # the reference runs while the builders work
            # The next batch does not wait for the few candidates that are slow to compile.
            self._collect(until=0 if shares_host else min(self.builders.size, len(candidates)) // 3)

    def _collect(self, until: int) -> None:
        """Measure what gets built, until no more than `until` candidates are still building."""
        while self._seconds_left > 0:
            patience = self._timeout if len(self._building) > until else 0
            done, _ = wait(self._building, patience, FIRST_COMPLETED)
            if not done:
                return
            future = next(x for x in self._building if x in done)
            task, candidate = self._building.pop(future)
            built = jobs.built(future, task.proposer(candidate.family).sampler.family.anchor.name)
            if not isinstance(built, Binary) or all(x.code != built.digest for x in task.records):
                self._record(task, candidate, built)

    def _submit_build(self, assignment: Assignment, recipe: str) -> Future[Binary | Failure]:
        return self.builders.submit(self.options.build_timeout, jobs.build, assignment, recipe)

    def _load(self, task: Task) -> None:
        try:
            reference = task.reference.result()
        except WorkerError as error:
            name = task.workload.name
            raise TunespaceError(
                f"{name} does not compile for {self.space.target.name} even unscheduled: {error}"
            ) from None
        self.runner.load(task.workload, reference)

    def _measure(self, task: Task, record: Record, built: Binary | Failure) -> Record:
        """`record`, with the outcome of checking and timing what was built for it."""
        outcome: float | Failure
        if isinstance(built, Failure):
            outcome = built
        else:
            self._load(task)
            leader = next((task.binaries.get(x.candidate) for x in task.fastest(1)), None)
            outcome = self.runner.measure(
                built, task.proposer(record.family).sampler.family.anchor.name, task.best, leader
            )
            record = replace(record, code=built.digest)
        if isinstance(outcome, Failure):
            return replace(
                record, outcome=outcome.kind, seconds=None, reason=outcome.reason, component=outcome.component
            )
        return replace(record, outcome="ok", seconds=outcome)

    def _record(self, task: Task, candidate: Candidate, built: Binary | Failure) -> None:
        record = self._measure(task, Record(candidate.id, candidate.family, self.space.hash, "ok"), built)
        record = replace(record, elapsed=time.monotonic() - self.started)
        self.store.add(task.key, record, candidate.recipe)
        task.add(record)
        task.new_trials += 1
        if isinstance(built, Binary):
            task.binaries[record.candidate] = built
            leaders = {x.candidate for x in task.fastest(2 * self.options.finalists)}
            task.binaries = {k: v for k, v in task.binaries.items() if k in leaders}
        self.observer(task, record)

    def _confirm(self, task: Task) -> None:
        """Time the leaders again, at length and in turns. Only one of them can then be called best."""
        leaders = task.fastest(self.options.finalists)
        if not leaders or (leaders[0].standing == "finalist" and not task.new_trials):
            return
        if not (finalists := self._with_binaries(task, leaders)):
            self._confirm(task)  # each has failed its new check, and made way for the next
            return
        self._load(task)
        if (times := self.runner.compare([task.binaries[x.candidate] for x in finalists])) is not None:
            beaten = [replace(x, standing="beaten") for x in task.records if x.seconds and x.standing != "beaten"]
            final = [replace(x, seconds=t, standing="finalist") for x, t in zip(finalists, times, strict=True)]
            self._amend(task, beaten + final)

    def _with_binaries(self, task: Task, records: Sequence[Record]) -> list[Record]:
        """Rebuild the kernels of earlier runs. One whose code has changed since is checked again."""
        futures = {}
        for record in records:
            if record.candidate not in task.binaries:
                assignment = Assignment.of(self.provenance.family_of(record), task.workload, self.space.backend)
                futures[record] = self._submit_build(assignment, self.store.recipe(task.key, record.candidate))
        self.builders.drain()
        for record, future in futures.items():
            built = jobs.built(future, record.family)
            if not isinstance(built, Binary) or built.digest != record.code:
                record = self._measure(task, record, built)
                self._amend(task, [record])
            if isinstance(built, Binary) and record.seconds is not None:
                task.binaries[record.candidate] = built
        wanted = {x.candidate for x in records} & task.binaries.keys()
        return [x for x in task.records if x.candidate in wanted]

    def _amend(self, task: Task, records: Sequence[Record]) -> None:
        self.store.update(task.key, records)
        task.amend(records)
