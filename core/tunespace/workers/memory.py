"""How much memory there is to use."""

from contextlib import suppress
from pathlib import Path

import psutil


def free_memory() -> int:
    """A container's limit counts, where it is below what the machine has."""
    free = int(psutil.virtual_memory().available)
    for limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            free = min(free, int(Path(limit).read_text()))
    return free
