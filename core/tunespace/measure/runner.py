"""The one process in which candidates run. It is replaced after a crash, a hang or any runtime error."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from math import inf
from typing import Self

from tunespace.api import Backend, Binary, Context
from tunespace.errors import TunespaceError
from tunespace.families import Failure
from tunespace.measure.checker import Checker
from tunespace.measure.timing import Timer, buffer_sets, interleaved
from tunespace.workers import Pool, WorkerError
from tunespace.workloads import Workload

_REFERENCE_TIMEOUT = 1800.0
_CLEAR_LOSS = 1.5


class Runner:
    def __init__(self, backend: Backend, context: Context, timeout: float) -> None:
        self._backend, self._context, self._timeout = backend, context, timeout
        self._pool = Pool(1)
        self._loaded: Workload | None = None
        self._reference_seconds = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self._pool.__exit__(*details)

    def load(self, workload: Workload, reference: Binary) -> None:
        """Run the reference, unless the process still has its results. Later calls are for this workload."""
        if self._loaded is workload:
            return
        start = time.monotonic()
        try:
            self._pool.submit(_REFERENCE_TIMEOUT, _load, workload, reference, self._backend, self._context).result()
        except WorkerError as error:
            self.reset()
            raise TunespaceError(
                f"{workload.name} cannot run even unscheduled, so nothing can be checked: {error.reason}; "
                "see that it stays within its buffers and that they fit in memory"
            ) from None
        self._loaded, self._reference_seconds = workload, time.monotonic() - start

    def measure(
        self, binary: Binary, component: str, to_beat: float = inf, leader: Binary | None = None
    ) -> float | Failure:
        """Check a kernel and, if it is right, time it. `component` is blamed if it is not.

        `leader` is the kernel that took `to_beat`. A close contender is timed in turns with it, and gets its
        time on the leader's scale: a GPU's clock falls by a tenth or more as it heats.
        """
        try:
            outcome = self._pool.submit(self._limit(1), _measure, binary, to_beat, leader).result()
        except WorkerError as error:
            self.reset()  # an error on a GPU poisons its context
            return Failure("timeout" if error.kind == "timeout" else "crash", error.reason, component)
        if isinstance(outcome, str):
            self.reset()  # a wrong kernel may also have written where it should not
            return Failure("wrong", outcome, component)
        return outcome

    def compare(self, binaries: Sequence[Binary]) -> list[float] | None:
        """Time kernels that have passed their checks again, at length and in turns. None if that fails."""
        try:
            return self._pool.submit(self._limit(len(binaries)), _compare, binaries).result()
        except WorkerError:
            self.reset()
            return None

    def reset(self) -> None:
        self._pool.abandon()
        self._loaded = None

    def _limit(self, kernels: int) -> float:
        """A large workload gets longer: a kernel is not hanging while the reference would still be at work."""
        return kernels * (self._timeout + 2 * self._reference_seconds)


@dataclass
class _Bench:
    checker: Checker
    buffers: list[list[object]]
    backend: Backend
    context: Context
    leader: dict[str, Timer] = field(default_factory=dict)
    """By the digest of its code."""

    @property
    def sample_seconds(self) -> float:
        return 0.01 if self.backend.shares_host else 0.002

    def timer(self, kernel: Callable[..., object]) -> Timer:
        return Timer([partial(kernel, *x) for x in self.buffers], self.backend, self.context.target)


_bench: list[_Bench] = []


def _load(workload: Workload, reference: Binary, backend: Backend, context: Context) -> None:
    _bench.clear()
    backend.prepare(context.target)
    checker = Checker(workload, reference, backend.device(context.target), context)
    sets = buffer_sets(sum(x.nbytes for x in workload.parameters), backend, context.target)
    _bench.append(_Bench(checker, [checker.fresh_arguments() for _ in range(sets)], backend, context))


def _measure(binary: Binary, to_beat: float, leader: Binary | None) -> float | str:
    (bench,) = _bench
    kernel = binary.load()["main"]
    if (error := bench.checker.first_error(kernel)) is not None:
        return error
    timer = bench.timer(kernel)
    if (first := timer.sample(bench.sample_seconds)) > _CLEAR_LOSS * to_beat:
        return first
    if leader is None:
        return interleaved([timer], bench.sample_seconds, rounds=3)[0]
    if leader.digest not in bench.leader:
        bench.leader = {leader.digest: bench.timer(leader.load()["main"])}
    ours, theirs = interleaved([timer, bench.leader[leader.digest]], bench.sample_seconds, rounds=4)
    return to_beat * ours / theirs


def _compare(binaries: Sequence[Binary]) -> list[float]:
    (bench,) = _bench
    return interleaved([bench.timer(x.load()["main"]) for x in binaries], 3 * bench.sample_seconds, rounds=10)
