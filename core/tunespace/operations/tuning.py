"""Tune workloads in a space."""

import re
import time as clock
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tunespace.api import Component, Context
from tunespace.errors import NoValidSchedule, TunespaceError
from tunespace.measure import Runner
from tunespace.operations.lookup import result_of
from tunespace.operations.setup import require_compiler, require_device, space_for, worker_count
from tunespace.options import with_options
from tunespace.results import Result
from tunespace.search.loop import Observer, Search
from tunespace.search.options import SearchOptions
from tunespace.search.task import Task
from tunespace.space import Space
from tunespace.store import DEFAULT_PATH, Store
from tunespace.targets import TargetLike
from tunespace.workers import Pool, nursery
from tunespace.workloads import Workload, WorkloadLike, load_workload

_UNITS = {"": 1, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}


@dataclass(frozen=True)
class TaskReport:
    workload: Workload
    weight: float
    trials: int
    new_trials: int
    failures: dict[str, int]
    """By class."""
    best: Result | None
    reasons: list[str]
    """Why there is no best, commonest first."""


@dataclass(frozen=True)
class Run:
    tasks: list[TaskReport]
    device: str
    seconds: float
    interrupted: bool


def tune(
    func: WorkloadLike,
    target: TargetLike | Space | None = None,
    *,
    trials: int | None = None,
    time: float | str | None = None,
    seed: int = 0,
    db: str | Path = DEFAULT_PATH,
    jobs: int | None = None,
    space: str | Path | Space | None = None,
    lock: str | Path | None = None,
    rule_set: str | None = None,
    only: str | Iterable[str] | None = None,
    without: str | Iterable[str] | None = None,
    options: Mapping[str, Mapping[str, Any]] | None = None,
    numerics: Mapping[str, bool] | None = None,
    components: Iterable[Component] = (),
    **search: Any,
) -> Result:
    """Search for the fastest kernel of `func` on `target` (by default `host`), and return it.

    `func` is a PrimFunc, an IRModule of one, a spec such as `matmul:512x512x512:f32`, or `file.py:name`.
    Records go to the store `db` as they are measured, and those already there count towards `trials`.
    `space` is a space file or a resolved Space. Further keywords are search options, such as `population`.

    Raises NoValidSchedule, with the commonest reasons, if no candidate builds and gives the right values.
    """
    nursery()
    choices = {"only": only, "without": without, "options": options, "numerics": numerics, "components": components}
    resolved = space_for(target, space, lock=lock, rule_set=rule_set, **choices)
    settings = search_options(resolved, {**search, "trials": trials, "time": time})
    run = tune_tasks([(load_workload(func), 1.0)], resolved, settings, seed=seed, db=db, jobs=jobs)
    if run.interrupted:
        raise KeyboardInterrupt
    (task,) = run.tasks
    if task.best is None:
        raise NoValidSchedule("\n  ".join([f"No valid schedule found for {task.workload.name}", *task.reasons]))
    return task.best


def search_options(space: Space, given: Mapping[str, Any]) -> SearchOptions:
    """The space's search options, overruled by those given. `time` may be text, such as `90s` or `5m`."""
    given = {k: v for k, v in given.items() if v is not None}
    merged = {**space.search, **given}
    if "time" in given and "trials" not in given:
        merged.pop("trials", None)
    if isinstance(text := merged.get("time"), str):
        found = re.fullmatch(r"(\d+\.?\d*|\.\d+) *([a-z]*)", text.strip().lower())
        if found is None or found[2] not in _UNITS:
            raise TunespaceError(f'cannot read the time "{text}"; write it as 90s, 5m or 2h')
        merged["time"] = float(found[1]) * _UNITS[found[2]]
    return with_options(SearchOptions(), merged, "the search")


def tune_tasks(
    workloads: Sequence[tuple[Workload, float]],
    space: Space,
    options: SearchOptions,
    *,
    seed: int = 0,
    db: str | Path = DEFAULT_PATH,
    jobs: int | None = None,
    observer: Observer = lambda *_: None,
    started: float | None = None,
) -> Run:
    """Tune weighted workloads under one budget. Equal ones become one task. Ctrl-C ends with the best so far."""
    started = clock.monotonic() if started is None else started
    require_compiler(space)
    device = require_device(space)
    merged: dict[str, tuple[Workload, float]] = {}
    for workload, weight in workloads:
        first, earlier = merged.get(workload.fingerprint, (workload, 0.0))
        merged[workload.fingerprint] = first, earlier + weight
    interrupted = False
    with (
        Pool(worker_count(jobs)) as builders,
        Store(db, writable=True) as store,
        Runner(space.backend, Context(space.target, space.numerics), options.run_timeout) as runner,
    ):
        search = Search(space, device, store, builders, runner, options, seed, observer, started)
        try:
            for workload, weight in merged.values():
                search.open(workload, weight)
            search.run()
        except KeyboardInterrupt:
            interrupted = True
        reports = [_report(search, x, interrupted) for x in search.tasks]
    return Run(reports, device, clock.monotonic() - started, interrupted)


def _report(search: Search, task: Task, interrupted: bool) -> TaskReport:
    best = None
    for record in task.fastest(1):
        binary = task.binaries.get(record.candidate)
        best = result_of(search.store, search.provenance, task.key, task.workload, record, binary)
    failures = Counter(x.outcome for x in task.records if x.outcome != "ok")
    reasons = [] if best or interrupted else task.reasons() or ["the time ran out before the first measurement"]
    return TaskReport(task.workload, task.weight, len(task.records), task.new_trials, dict(failures), best, reasons)
