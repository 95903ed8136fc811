"""Devices of one model, each with one measurement at a time. Losing one loses no measurement."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import TypeVar

from tunespace.api import Binary
from tunespace.errors import TunespaceError
from tunespace.measure.runner import CannotRun, Runner
from tunespace.space.outcomes import Failure
from tunespace.workloads.workload import Workload

T = TypeVar("T")


class DeviceLost(Exception):
    """Raised by a remote runner whose device has gone for good."""


class Devices(AbstractContextManager["Devices"]):
    def __init__(self, runners: Sequence[Runner]) -> None:
        self._all, self._alive, self._idle = list(runners), list(runners), list(runners)
        self._threads = ThreadPoolExecutor(len(runners))
        self._changed = threading.Condition()
        self._last_loss = ""

    def __exit__(self, *details: object) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._lose(*self._all)
        for runner in self._all:
            runner.__exit__(*details)

    @property
    def count(self) -> int:
        return max(1, len(self._alive))

    def submit(self, workload: Workload, reference: Binary, action: Callable[[Runner], T]) -> Future[T]:
        """Run `action` on the next free runner, once that has loaded the workload."""
        return self._threads.submit(self._run, workload, reference, action)

    def _run(self, workload: Workload, reference: Binary, action: Callable[[Runner], T]) -> T:
        """Run `action`. After a crash on a remote device it is tried once more, in case the machine was at fault."""
        crashed = False
        while True:
            runner = self._take(workload)
            may_retry = runner.is_remote and not crashed
            try:
                runner.load(workload, reference)
                outcome = action(runner)
                if not (may_retry and isinstance(outcome, Failure) and outcome.kind == "crash"):
                    return outcome
                crashed = True
            except CannotRun:
                if not may_retry:
                    raise
                crashed = True
            except DeviceLost as error:
                self._last_loss = str(error)
                self._lose(runner)
            finally:
                with self._changed:
                    self._idle += [runner] if runner in self._alive else []
                    self._changed.notify_all()

    def _take(self, workload: Workload) -> Runner:
        with self._changed:
            self._changed.wait_for(lambda: self._idle or not self._alive)
            if not self._alive:
                raise TunespaceError(
                    f"no device is left to measure on: {self._last_loss}. The records so far are in the store; "
                    "bring the devices back and run again"
                )
            runner = max(self._idle, key=lambda runner: runner.holds(workload))
            self._idle.remove(runner)
            return runner

    def _lose(self, *runners: Runner) -> None:
        with self._changed:
            self._alive = [runner for runner in self._alive if runner not in runners]
            self._changed.notify_all()
