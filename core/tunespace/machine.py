"""How many CPUs and how much memory this process may really use. In a container that is less than the machine has."""

import os
from collections.abc import Iterator
from contextlib import suppress
from math import ceil
from pathlib import Path

import psutil

_MEMBERSHIPS, _MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")

# The files of a control group, in version 2 and in version 1.
_QUOTA_FILES = (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])
_MEMORY_FILES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def usable_cpus() -> int:
    """The CPUs in this process's affinity mask, or its CPU quota rounded up if that is less."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _control_groups("cpu"):
        for files in _QUOTA_FILES:
            with suppress(OSError, ValueError):  # no quota is written as "max", or as -1
                quota, period = (int(word) for file in files for word in (group / file).read_text().split())
                count = min(count, ceil(quota / period)) if quota > 0 else count
    return count


def free_memory() -> int:
    """The bytes that can still be had: what the machine has available, or what is left under a container's limit."""
    free = int(psutil.virtual_memory().available)
    for group in _control_groups("memory"):
        for limit, usage, cache in _MEMORY_FILES:
            with suppress(OSError, ValueError):
                left = int((group / limit).read_text()) - int((group / usage).read_text())
                statistics = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
                free = min(free, max(0, left + int(statistics.get(cache, 0))))  # the kernel gives up idle file cache
    return free


def _control_groups(controller: str) -> Iterator[Path]:
    """The folder of this process's control group and those above it. The limit of each one applies."""
    for line in _MEMBERSHIPS.read_text().splitlines() if _MEMBERSHIPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # version 2 names no controller
            own = Path(path.lstrip("/"))
            yield from (_MOUNT / (controller if controllers else "") / folder for folder in (own, *own.parents))
