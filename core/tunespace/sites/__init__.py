"""Where candidates are built and measured: on this machine, behind TVM's RPC tracker, or on a Ray cluster."""

from tunespace.sites.opening import Remote, open_site
from tunespace.sites.site import Site, require_compiler, worker_count

__all__ = ["Remote", "Site", "open_site", "require_compiler", "worker_count"]
