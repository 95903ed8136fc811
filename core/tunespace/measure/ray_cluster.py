"""Build and measure on a Ray cluster. Each Ray process runs its jobs in a worker of ours, which it can replace."""

import logging
from collections import Counter
from contextlib import suppress
from functools import cache
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tunespace.api import Backend, Binary, Declined, Target
from tunespace.errors import TunespaceError, summary
from tunespace.measure.devices import DeviceLost, Devices
from tunespace.measure.pool import Pool
from tunespace.measure.runner import Runner
from tunespace.measure.site import MAX_JOBS, Site, connect, split_address, worker_count
from tunespace.measure.worker import LocalWorker, WorkerError
from tunespace.space.space import Space
from tunespace.workloads.workload import Workload

_START_SECONDS = 90.0  # on top of a job's own limit: a new process imports TVM, and may wait for a free core
_RETRIES = 5


def ray_site(space: Space, address: str, jobs: int | None, run_timeout: float) -> Site:
    _join(address.strip())
    nodes = [node for node in ray.nodes() if node["Alive"]]
    cores = int(sum(node["Resources"].get("CPU", 0) for node in nodes))
    if space.target.is_gpu:
        places = [{"num_gpus": 1}] * int(ray.available_resources().get("GPU", 0))
    else:  # nodes on one host share its CPU, which is one device
        hosts = {node["NodeManagerHostname"]: node["NodeID"] for node in nodes if node["Resources"].get("CPU")}
        places = [{"scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=False)} for node in hosts.values()]
    if not cores or not places:
        raise TunespaceError(f"the Ray cluster at {address} has no free {'GPU' if cores else 'CPU'}; add a node")
    builders = Pool(worker_count(min(cores, MAX_JOBS) if jobs is None else jobs), _TaskWorker)
    runners = [_RayRunner(space, place, run_timeout) for place in places]
    devices = Devices(runners)
    try:
        model = one_model([runner.model() for runner in runners], space.target)
    except BaseException:
        devices.__exit__()
        raise
    return Site(model, builders, devices, space.backend.shares_host)


def one_model(answers: list[str | Declined], target: Target) -> str:
    """The one model that all the devices are. Several are refused, because their times cannot be compared."""
    for answer in answers:
        if isinstance(answer, Declined):
            raise TunespaceError(f"a node of the Ray cluster cannot measure for {target.name}: {answer.reason}")
    models = Counter(map(str, answers))
    if len(models) > 1:
        found = ", ".join(f"{count} x {name}" for name, count in sorted(models.items()))
        raise TunespaceError(f"the Ray cluster mixes device models ({found}); give each model a cluster of its own")
    return next(iter(models))


def _join(address: str) -> None:
    if ray.is_initialized():
        return
    if address != "auto":
        connect(split_address(address.removeprefix("ray://"), "a Ray address"), "Ray cluster").close()
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, RuntimeError, ValueError) as error:
        raise TunespaceError(f"cannot join the Ray cluster at {address}: {summary(error)}") from None


def _answer(reference: ray.ObjectRef, timeout: float) -> bytes:
    try:
        return ray.get(reference, timeout=timeout + _START_SECONDS)
    except RayTaskError as error:
        if isinstance(error.cause, WorkerError):
            raise error.cause from None
        raise TunespaceError(
            f"a Ray node cannot run tunespace: {summary(error.cause)}; install the same packages on every node"
        ) from None


@cache
def _own_worker() -> LocalWorker:
    return LocalWorker()


def _ask_own_worker(request: bytes, timeout: float) -> bytes:
    return _own_worker().ask(request, timeout)


class _TaskWorker:
    """A builder. Ray runs each job on whichever core is free, and again if its node goes."""

    _task = ray.remote(num_cpus=1, max_retries=_RETRIES)(_ask_own_worker)

    def __init__(self) -> None:
        self._running: ray.ObjectRef | None = None

    def ask(self, request: bytes, timeout: float) -> bytes:
        self._running = self._task.remote(request, timeout)
        try:
            return _answer(self._running, timeout)
        except RayError as error:  # not the candidate's fault, so it must not become its record
            raise TunespaceError(f"the Ray cluster cannot build: {summary(error)}; mend it and run again") from None
        finally:
            self._running = None

    def restart(self) -> None:
        if (running := self._running) is not None:
            with suppress(RayError):
                ray.cancel(running, force=True)

    close = restart


class _ActorWorker:
    """A runner's process, on the device that Ray has reserved for it."""

    def __init__(self, place: dict[str, Any]) -> None:
        self._make = ray.remote(LocalWorker).options(num_cpus=0, max_concurrency=2, **place).remote
        self._actor = self._make()
        self.is_lost = False

    def ask(self, request: bytes, timeout: float) -> bytes:
        try:
            return _answer(self._actor.ask.remote(request, timeout), timeout)
        except (RayError, GetTimeoutError) as error:
            self.is_lost = True
            raise WorkerError("crash", summary(error)) from None

    def restart(self) -> None:
        with suppress(RayError):
            ray.get(self._actor.restart.remote(), timeout=_START_SECONDS)

    def replace(self) -> None:
        self.close()
        self._actor, self.is_lost = self._make(), False

    def close(self) -> None:
        ray.kill(self._actor)


class _RayRunner(Runner):
    is_remote = True

    def __init__(self, space: Space, place: dict[str, Any], timeout: float) -> None:
        self._worker = _ActorWorker(place)
        super().__init__(space.backend, space.context, timeout, lambda: self._worker)
        self._model = self._ask_model()

    def _ask_model(self) -> Any:
        return self._pool.submit(_START_SECONDS / 3, _model_here, self._backend, self._context.target)

    def model(self) -> str | Declined:
        try:
            return self._model.result()
        except WorkerError as error:
            return Declined(error.reason)

    def load(self, workload: Workload, reference: Binary) -> None:
        if self._worker.is_lost:
            before = self.model()
            self._worker.replace()
            self._model = self._ask_model()
            if (now := self.model()) != before:
                raise DeviceLost(f"a Ray node with a {before} has gone ({getattr(now, 'reason', 'a ' + str(now))})")
        super().load(workload, reference)


def _model_here(backend: Backend, target: Target) -> str | Declined:
    return backend.compiler(target) and backend.device_name(target)
