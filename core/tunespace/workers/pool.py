"""Jobs on workers that are replaced when they crash or hang."""

import os
import pickle
import queue
import signal
import sys
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, Literal, Self, TypeVar

import cloudpickle

from tunespace.errors import TunespaceError
from tunespace.workers.nursery import nursery

T = TypeVar("T")


class WorkerError(Exception):
    """A job raised, killed its worker, or ran out of time."""

    def __init__(self, kind: Literal["error", "crash", "timeout"], reason: str) -> None:
        super().__init__(reason)
        self.kind, self.reason = kind, reason


def default_jobs() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class _Worker:
    def __init__(self) -> None:
        self._nursery = nursery()
        self._pid, self.connection = self._nursery.fork()
        self._lock = threading.Lock()
        self.ending: tuple[int, str] | None = None

    def stop(self) -> tuple[int, str]:
        with self._lock:
            if self.ending is None:
                self.ending = self._nursery.stop(self._pid)
            return self.ending


class Pool:
    """Up to `size` workers, started when first needed. A worker keeps its caches between jobs."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._threads = ThreadPoolExecutor(size)
        self._idle: queue.LifoQueue[_Worker] = queue.LifoQueue()
        self._workers: set[_Worker] = set()
        self._futures: set[Future[Any]] = set()
        self._warned: set[str] = set()
        self._closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._closed = True
        self.abandon()
        self._threads.shutdown(wait=False)

    def submit(self, timeout: float, function: Callable[..., T], *arguments: Any) -> Future[T]:
        """The future raises WorkerError, or a TunespaceError that the job raised."""
        request = pickle.dumps((sys.path, cloudpickle.dumps((function, arguments))))
        future = self._threads.submit(self._run, request, timeout)
        self._futures.add(future)
        future.add_done_callback(self._futures.discard)
        return future

    def drain(self, timeout: float | None = None) -> None:
        """Wait until no worker is busy."""
        wait(list(self._futures), timeout)

    def abandon(self) -> None:
        """Drop every job, waiting or running, and every worker."""
        for future in list(self._futures):
            future.cancel()
        for worker in list(self._workers):
            self._retire(worker)

    def _retire(self, worker: _Worker) -> tuple[int, str]:
        self._workers.discard(worker)
        with suppress(TunespaceError):
            return worker.stop()
        return 0, ""

    def _take(self) -> _Worker:
        with suppress(queue.Empty):
            while (worker := self._idle.get_nowait()).ending is not None:
                worker.connection.close()
            return worker
        worker = _Worker()
        self._workers.add(worker)
        if self._closed:
            self._retire(worker)
        return worker

    def _run(self, request: bytes, timeout: float) -> Any:
        worker = self._take()
        try:
            outcome, value, notes = _exchange(worker.connection, request, timeout)
        except TimeoutError:
            self._retire(worker)
            worker.connection.close()
            raise WorkerError("timeout", f"did not finish in {timeout:.3g} s") from None
        except (EOFError, OSError):
            ending = self._retire(worker)
            worker.connection.close()
            raise WorkerError("crash", _death(*ending)) from None
        self._idle.put(worker)
        for note in set(notes) - self._warned:
            self._warned.add(note)
            warnings.warn(note, stacklevel=1)
        if outcome != "ok":
            raise TunespaceError(value) if outcome == "refused" else WorkerError("error", value)
        return value


def _exchange(connection: Connection, request: bytes, timeout: float) -> tuple[str, Any, list[str]]:
    connection.send_bytes(request)
    if not connection.poll(timeout):
        raise TimeoutError
    return pickle.loads(connection.recv_bytes())


def _death(code: int, last_words: str) -> str:
    if code >= 0:
        return f"its process exited with status {code}" + (f": {last_words[:200]}" if last_words else "")
    hint = ", perhaps for lack of memory" if -code == signal.SIGKILL else ""
    return f"its process died of {signal.Signals(-code).name}{hint}"
