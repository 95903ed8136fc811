"""Open the site that the user asks for: this machine, an RPC tracker, or a Ray cluster."""

from dataclasses import dataclass
from functools import partial

from tunespace.api import Declined
from tunespace.environment import optional
from tunespace.errors import TunespaceError
from tunespace.measure.devices import Devices
from tunespace.measure.pool import Pool
from tunespace.measure.rpc import rpc_site
from tunespace.measure.runner import Runner
from tunespace.measure.site import Site, require_compiler, worker_count
from tunespace.measure.worker import LocalWorker
from tunespace.space.space import Space


@dataclass(frozen=True)
class Remote:
    """Where to measure. With nothing set, it is this machine."""

    rpc: str | None = None
    rpc_key: str | None = None
    ray: str | None = None


def open_site(
    space: Space, remote: Remote, jobs: int | None, run_timeout: float, run_memory: float | None = None
) -> Site:
    uses_rpc = remote.rpc is not None or remote.rpc_key is not None
    if uses_rpc and remote.ray is not None:
        raise TunespaceError("measure either through an RPC tracker or on Ray, not both")
    if remote.ray is not None:
        optional("ray", "measuring on a Ray cluster")
        from tunespace.measure.ray_cluster import ray_site

        return ray_site(space, remote.ray, jobs, run_timeout)
    require_compiler(space)
    if uses_rpc:
        return rpc_site(space, remote.rpc, remote.rpc_key, jobs, run_timeout)
    if isinstance(device := space.backend.device_name(space.target), Declined):
        raise TunespaceError(
            f"cannot measure for {space.target.name}: {device.reason}; tune on a machine that has the device, "
            "reach one by --rpc or --ray, or compile without one by `tunespace check`"
        )
    builders, worker = Pool(worker_count(jobs)), partial(LocalWorker, run_memory and run_memory * 2**30)
    runner = Runner(space.backend, space.context, run_timeout, worker)
    return Site(device, builders, Devices([runner]), space.backend.shares_host)
