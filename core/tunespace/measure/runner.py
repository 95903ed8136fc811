"""The one process in which a device's candidates run. It is replaced after a crash, a hang or any runtime error."""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from math import inf
from typing import TypeVar

from tunespace.api import Backend, Binary, Context
from tunespace.errors import TunespaceError
from tunespace.measure import bench
from tunespace.measure.checker import Mismatch
from tunespace.measure.pool import Pool
from tunespace.measure.worker import LocalWorker, Worker, WorkerError
from tunespace.space.outcomes import Failure
from tunespace.workloads.workload import Workload

T = TypeVar("T")

_REFERENCE_TIMEOUT = 1800.0

# Earlier workloads' inputs and results are kept, which spares their references another run.
_LEAST_KEPT_BYTES = 2 << 30
_KEPT_SHARE = 0.3  # of the memory that was free


class Runner(AbstractContextManager["Runner"]):
    is_remote = False
    """If true, what looks like a kernel's crash may be the loss of the machine."""

    def __init__(
        self,
        backend: Backend,
        context: Context,
        timeout: float,
        make_worker: Callable[[], Worker] = LocalWorker,
        *,
        may_keep_more: bool = False,
    ) -> None:
        """With `may_keep_more`, the runner is alone on its device, and keeps as many workloads as suit its memory."""
        self._may_keep_more = may_keep_more
        self._backend, self._context, self._timeout = backend, context, timeout
        self._pool = Pool(1, make_worker)
        self._loaded: dict[Workload, tuple[int, float]] = {}
        """For each loaded workload, the latest last: the bytes that it holds, and the seconds that its reference took.
        """

    def __exit__(self, *details: object) -> None:
        self._pool.__exit__(*details)

    def holds(self, workload: Workload) -> bool:
        return workload in self._loaded

    def load(self, workload: Workload, reference: Binary) -> None:
        """Run the reference, unless the process still has its results. Later calls are for this workload."""
        if workload in self._loaded:
            self._loaded[workload] = self._loaded.pop(workload)
            return
        while (held := sum(size for size, _ in self._loaded.values())) > _LEAST_KEPT_BYTES and held > self._kept_bytes:
            self._loaded = dict(list(self._loaded.items())[1:])
        kept = [workload.fingerprint for workload in self._loaded]
        start = time.monotonic()
        try:
            arguments = workload, reference, self._backend, self._context, kept, not self.is_remote
            job = self._pool.submit(_REFERENCE_TIMEOUT, bench.load, *arguments)
            self._loaded[workload] = job.result(), time.monotonic() - start
        except WorkerError as error:
            self.reset()
            raise CannotRun(
                f"{workload.name} cannot run even unscheduled, so nothing can be checked: {error.reason}; "
                "see that it stays within its buffers and that they fit in memory"
            ) from None

    def measure(
        self, binary: Binary, component: str, to_beat: float = inf, leader: Binary | None = None
    ) -> float | Failure:
        """Check a kernel and, if it is right, time it. `component` is blamed if it is not.

        `leader` is the kernel that took `to_beat`. A close contender is timed in turns with it, and gets its
        time on the leader's scale: a GPU's clock falls by a tenth or more as it heats.
        """
        return self._judged(component, bench.measure, binary, to_beat, leader)

    def check(self, binary: Binary, component: str, sizes: Sequence[int]) -> Failure | None:
        """Check, at the loaded workload's size, a kernel that takes these run-time sizes first."""
        return self._judged(component, bench.check, binary, sizes)

    def _judged(self, component: str, job: Callable[..., T | Mismatch], *arguments: object) -> T | Failure:
        try:
            outcome = self._pool.submit(self._limit(1), job, self._current, *arguments).result()
        except WorkerError as error:
            self.reset()  # an error on a GPU poisons its context
            return Failure("timeout" if error.kind == "timeout" else "crash", error.reason, component, error.details)
        if isinstance(outcome, Mismatch):
            self.reset()  # a wrong kernel may also have written where it should not
            return Failure("wrong", outcome.reason, component, outcome.details)
        return outcome

    def compare(self, binaries: Sequence[Binary]) -> list[float] | None:
        """Time kernels that have passed their checks again, at length and in turns. None if that fails."""
        try:
            return self._pool.submit(self._limit(len(binaries)), bench.compare, self._current, binaries).result()
        except WorkerError:
            self.reset()
            return None

    def reset(self) -> None:
        self._pool.abandon()
        self._loaded.clear()

    @cached_property
    def _kept_bytes(self) -> float:
        if not self._may_keep_more:
            return 0
        job = self._pool.submit(self._timeout, bench.free_bytes, self._backend, self._context.target)
        try:
            return _KEPT_SHARE * job.result()
        except WorkerError:
            self.reset()
            return 0

    @property
    def _current(self) -> str:
        return next(reversed(self._loaded)).fingerprint

    def _limit(self, kernels: int) -> float:
        """The time limit for this many kernels. It grows with the reference's time, so a large workload gets longer."""
        return kernels * (self._timeout + 2 * next(reversed(self._loaded.values()))[1])


class CannotRun(TunespaceError):
    """A workload's reference failed, so none of its candidates can be checked."""
