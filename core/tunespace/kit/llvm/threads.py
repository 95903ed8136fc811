"""Keeps TVM's thread pool within what the process is allowed, and working after a fork."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from tunespace.machine import usable_cpus

T = TypeVar("T")

_stand_ins: dict[int, ThreadPoolExecutor] = {}
"""In a forked process: the thread that runs kernels for the thread that forked."""


def configure_pool(cores: int) -> None:
    """TVM reads these variables when a thread first runs a parallel loop. The user's own values stay."""
    os.environ.setdefault("TVM_NUM_THREADS", str(min(cores, usable_cpus())))  # the default is half of the machine's
    os.environ.setdefault("TVM_BIND_THREADS", "0")  # it would pin to CPUs 0 to N-1, whatever the process may use


def safe_after_fork(call: Callable[..., T]) -> Callable[..., T]:
    """Wrap `call` so that, in a forked process, it runs on a new thread.

    Each thread has a pool of its own. A fork copies the forking thread's pool without its workers, so a parallel loop
    on that thread would wait for ever. A new thread gets a new pool.
    """

    def run(*arguments: object) -> T:
        if _stand_ins and (stand_in := _stand_ins.get(threading.get_ident())):
            return stand_in.submit(call, *arguments).result()
        return call(*arguments)

    return run


def _after_fork() -> None:
    _stand_ins.clear()
    _stand_ins[threading.get_ident()] = ThreadPoolExecutor(1)


os.register_at_fork(after_in_child=_after_fork)
