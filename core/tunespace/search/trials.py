"""Check and time what was built for a candidate, to make its record."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from typing import TypeVar

from tunespace.api import Binary
from tunespace.measure.runner import CannotRun, Runner
from tunespace.measure.site import Site
from tunespace.measure.worker import WorkerError
from tunespace.search.task import Task
from tunespace.space.outcomes import Failure
from tunespace.store.records import Record

T = TypeVar("T")


def on_device(task: Task, site: Site, action: Callable[[Runner], T]) -> Future[T]:
    """Run `action` on a device that has the task loaded. The future raises CannotRun if the reference fails."""
    if isinstance(error := task.reference.exception(), WorkerError):
        failed: Future[T] = Future()
        failed.set_exception(CannotRun(f"{task.workload.name} does not compile even unscheduled: {error}"))
        return failed
    return site.devices.submit(task.workload, task.reference.result(), action)


def measure(task: Task, record: Record, built: Binary | Failure, site: Site) -> Future[Record]:
    """A future of `record`, filled in with the outcome of checking and timing `built`."""
    result: Future[Record] = Future()
    if isinstance(built, Failure):
        result.set_result(_with_outcome(record, built))
        return result
    anchor, to_beat = task.strategy(record.family).family.anchor.name, task.best
    leader = next((task.binaries.get(record.candidate) for record in task.fastest(1)), None)

    def finish(measured: Future[float | Failure]) -> None:
        try:
            result.set_result(_with_outcome(replace(record, code=built.digest), measured.result()))
        except Exception as error:
            result.set_exception(error)

    on_device(task, site, lambda runner: runner.measure(built, anchor, to_beat, leader)).add_done_callback(finish)
    return result


def _with_outcome(record: Record, outcome: float | Failure) -> Record:
    if isinstance(outcome, Failure):
        cause = {"reason": outcome.reason, "component": outcome.component, "details": outcome.details}
        return replace(record, outcome=outcome.kind, seconds=None, **cause)  # type: ignore[arg-type]
    return replace(record, outcome="ok", seconds=outcome)
