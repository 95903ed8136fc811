"""Check a kernel that takes its sizes at run time, at several of them."""

import hashlib
import queue
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, suppress

from tunespace.api import Backend, Binary, Context, Lowered
from tunespace.environment import cache_folder
from tunespace.errors import TunespaceError
from tunespace.measure.pool import Pool
from tunespace.measure.reference import build_reference
from tunespace.measure.runner import Runner
from tunespace.measure.worker import WorkerError
from tunespace.space.outcomes import Failure
from tunespace.space.space import Space
from tunespace.workloads.workload import Workload

_MOST_RUNNERS = 4  # most of a check is the host's work on inputs and tolerances, so a few can share one device


def _compile(backend: Backend, lowered: Lowered, context: Context) -> None:
    backend.compile(lowered, context)


class RangeChecks(AbstractContextManager["RangeChecks"]):
    """Several threads may use it at once. Code that has passed at a size on this device is not run there again."""

    def __init__(self, space: Space, jobs: int, build_timeout: float, run_timeout: float) -> None:
        self._space, self._build_timeout, self._resources = space, build_timeout, ExitStack()
        self._device = space.backend.device_name(space.target)
        self._builders = self._resources.enter_context(Pool(jobs))
        self._idle: queue.LifoQueue[Runner] = queue.LifoQueue()
        for _ in range(1 if space.backend.shares_host else min(jobs, _MOST_RUNNERS)):
            self._idle.put(self._resources.enter_context(Runner(space.backend, space.context, run_timeout)))

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    def require_compiles(self, lowered: Lowered, context: Context) -> None:
        """Raise TunespaceError unless a kernel compiles in good time. It is tried in a worker, which can be stopped."""
        try:
            self._builders.submit(self._build_timeout, _compile, self._space.backend, lowered, context).result()
        except WorkerError as error:
            raise TunespaceError(f"it does not compile: {error.reason}") from None

    def require(self, binary: Binary, family: str, cases: Sequence[tuple[Workload, Sequence[int]]]) -> None:
        """Raise TunespaceError unless `binary` computes each workload, when it is given the sizes that go with it."""
        backend, target = self._space.backend, self._space.target
        marks = {workload: cache_folder() / "checked" / self._key(binary, workload) for workload, _ in cases}
        due = [(workload, sizes) for workload, sizes in cases if not marks[workload].exists()]
        references = [
            self._builders.submit(self._build_timeout, build_reference, each, backend, target) for each, _ in due
        ]
        for (workload, sizes), reference in zip(due, references, strict=True):
            try:
                failure = self._check(binary, family, workload, sizes, reference.result())
            except WorkerError as error:
                raise TunespaceError(f"the reference of {workload.name} does not build: {error.reason}") from None
            if failure is not None:
                raise TunespaceError(f"it fails its check as {workload.name} ({failure.kind}: {failure.reason})")
            with suppress(OSError):
                marks[workload].parent.mkdir(parents=True, exist_ok=True)
                marks[workload].touch()

    def _check(
        self, binary: Binary, family: str, workload: Workload, sizes: Sequence[int], reference: Binary
    ) -> Failure | None:
        runner = self._idle.get()
        try:
            runner.load(workload, reference)
            return runner.check(binary, family, sizes)
        finally:
            self._idle.put(runner)

    def _key(self, binary: Binary, workload: Workload) -> str:
        numerics = sorted(self._space.numerics.enabled)
        text = f"{binary.digest} {workload.fingerprint} {self._space.target.key} {self._device} {numerics}"
        return hashlib.sha256(text.encode()).hexdigest()[:32]
