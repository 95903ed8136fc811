"""Build here, and measure on devices behind TVM's RPC tracker. They need only TVM's runtime."""

import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tvm
import tvm.rpc

from tunespace.api import Backend, Binary, Declined, Stopwatch, Target
from tunespace.errors import TunespaceError
from tunespace.measure.devices import DeviceLost, Devices
from tunespace.measure.pool import Pool
from tunespace.measure.runner import CannotRun, Runner
from tunespace.measure.site import CONNECT_SECONDS, Site, worker_count
from tunespace.measure.tracker import Tracker
from tunespace.measure.worker import WorkerError
from tunespace.space.space import Space
from tunespace.workloads.workload import Workload

_LEASE_TIMEOUTS = 12  # a server ends a session only when its lease does, so a hung kernel holds the device until then
_RETURN_SECONDS = 15.0  # for the last server to be restarted


def rpc_site(space: Space, address: str | None, key: str | None, jobs: int | None, run_timeout: float) -> Site:
    tracker = Tracker.named(address, key)
    if tracker.key not in (servers := tracker.servers()):
        known = ", ".join(f"{name} ({count})" for name, count in sorted(servers.items())) or "none"
        problem = f'has no server under the key "{tracker.key}"' if tracker.key else "needs a key (--rpc-key)"
        raise TunespaceError(f"{tracker} {problem}; the keys that it has: {known}")
    if isinstance(linker := space.backend.linker(space.target), Declined):
        raise TunespaceError(f"cannot link kernels for {space.target.name}: {linker.reason}")
    builders = Pool(worker_count(jobs))
    claims: list[Runner] = []
    runners = [_RpcRunner(space, tracker, claims, run_timeout) for _ in range(servers[tracker.key])]
    # Servers do not tell their model. By TVM's convention, a key stands for one.
    return Site(f"rpc:{tracker.key}", builders, Devices(runners), shares_host=False)


class _RpcRunner(Runner):
    """Holds one server at a time, on a lease that it renews between measurements."""

    is_remote = True

    def __init__(self, space: Space, tracker: Tracker, claims: list[Runner], timeout: float) -> None:
        super().__init__(_SessionBackend(), space.context, timeout)
        self._tracker = tracker
        self._claims = claims
        """The run's runners that hold a server or wait for one, in the order of asking."""
        self._lease = _LEASE_TIMEOUTS * max(timeout, 1.0)
        self._renew_at = 0.0

    def load(self, workload: Workload, reference: Binary) -> None:
        if time.monotonic() > self._renew_at:
            self.reset()
            self._request()
        start = time.monotonic()
        try:
            super().load(workload, reference)
        except CannotRun:
            self._lease = max(self._lease, 8 * (time.monotonic() - start))  # it may have outlasted the lease
            raise
        if (needed := 8 * (time.monotonic() - start)) > self._lease:
            self._lease, self._renew_at = 2 * needed, 0.0
            self.load(workload, reference)

    def reset(self) -> None:
        super().reset()
        self._renew_at = 0.0

    def _request(self) -> None:
        """Wait for a free server, unless the run's other runners have claimed all that the tracker still has."""
        missing_since = time.monotonic()
        if self in self._claims:
            self._claims.remove(self)
        self._claims.append(self)
        while True:
            try:
                if self._tracker.servers()[self._tracker.key] <= self._claims.index(self):
                    raise TunespaceError(f'{self._tracker} has lost a server under "{self._tracker.key}"')
                missing_since = time.monotonic()
                if self._tracker.free_servers():
                    target = self._context.target
                    job = self._pool.submit(3 * CONNECT_SECONDS, _open_session, self._tracker, self._lease, target)
                    if not job.result():
                        self._claims.remove(self)
                        raise DeviceLost(f'a server under "{self._tracker.key}" has no {target.kind} device')
                    self._renew_at = time.monotonic() + self._lease / 2
                    return
            except WorkerError:  # another client took the server, or it has just gone
                self.reset()
            except TunespaceError as error:
                if self._claims.index(self) or time.monotonic() > missing_since + _RETURN_SECONDS:
                    self._claims.remove(self)
                    raise DeviceLost(str(error)) from None
            time.sleep(0.2)


_session: list[tvm.rpc.RPCSession] = []
"""In a runner's process, this holds the session with its server."""


def _open_session(tracker: Tracker, lease: float, target: Target) -> bool:
    """Lease a server, and return whether it has a device for `target`."""
    _session[:] = [tvm.rpc.connect_tracker(*tracker.address).request(tracker.key, session_timeout=lease, max_retry=1)]
    return bool(_SessionBackend().device(target).exist)


class _RemoteModule:
    """A module on a server. Its functions remember their module and name, which timing on the server needs."""

    def __init__(self, module: tvm.runtime.Module) -> None:
        self._module = module

    def __getitem__(self, name: str) -> "_RemoteFunction":
        return _RemoteFunction(self._module, name, self._module[name])


@dataclass(frozen=True)
class _RemoteFunction:
    module: tvm.runtime.Module
    name: str
    function: Callable[..., object]

    def __call__(self, *arguments: object) -> object:
        return self.function(*arguments)


@dataclass(frozen=True)
class _SessionBackend(Backend):
    name: str = "rpc"

    def device(self, target: Target) -> tvm.runtime.Device:
        return _session[0].device(target.tvm.get_target_device_type(), 0)

    def load(self, binary: Binary, target: Target) -> Any:
        with tempfile.TemporaryDirectory(prefix="tunespace-") as folder:
            # A new name each time: writing over a library that the server has loaded would crash it.
            path = Path(folder, f"{binary.digest}-{time.monotonic_ns()}.so")
            path.write_bytes(binary.library or b"")
            _session[0].upload(str(path))
        module = _session[0].load_module(path.name)
        _session[0].remove(path.name)
        return _RemoteModule(module)

    def stopwatch(self, calls: Sequence[Any], target: Target) -> Stopwatch:
        """Time the calls by the server's own clock, so that the network is not counted."""
        kernel, arguments, device = calls[0].func, calls[0].args, self.device(target)
        return lambda repeats: kernel.module.time_evaluator(kernel.name, device, repeats * len(calls))(*arguments).mean
