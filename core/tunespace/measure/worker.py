"""One worker: a process that answers requests, and is replaced when it crashes or hangs."""

import signal
import threading
import time
from contextlib import suppress
from typing import Literal, Protocol

import psutil

from tunespace.errors import TunespaceError, without_scratch_folders
from tunespace.machine import free_memory
from tunespace.measure.fork_server import fork_server

_MEMORY_SHARE = 0.8
_WATCH_SECONDS = 0.1


class WorkerError(Exception):
    """A job raised, killed its worker, or ran out of time."""

    def __init__(self, kind: Literal["error", "crash", "timeout"], reason: str, details: str = "") -> None:
        """`details` is the job's traceback, or the end of what its process printed."""
        super().__init__(kind, reason, details)
        self.kind, self.reason, self.details = kind, reason, details

    def __str__(self) -> str:
        return self.reason


class Worker(Protocol):
    def ask(self, request: bytes, timeout: float) -> bytes:
        """Run one job. Raises WorkerError if the process dies or the time runs out."""

    def restart(self) -> None:
        """End the process, and the job that it is on. The next job gets a new one."""

    def close(self) -> None: ...


class _Process:
    def __init__(self) -> None:
        self._fork_server = fork_server()
        self._pid, self.connection = self._fork_server.fork()
        self._lock = threading.Lock()
        self.ending: tuple[int, str] | None = None

    def resident_bytes(self) -> int:
        with suppress(psutil.Error):
            return int(psutil.Process(self._pid).memory_info().rss)
        return 0

    def stop(self) -> tuple[int, str]:
        with self._lock:
            if self.ending is None:
                self.ending = 0, ""
                with suppress(TunespaceError):
                    self.ending = self._fork_server.stop(self._pid)
            return self.ending


class LocalWorker:
    def __init__(self, memory: float | None = None) -> None:
        """`memory` is the most bytes that its process may hold; by default, most of what is free."""
        self._memory = memory or _MEMORY_SHARE * free_memory()
        self._process: _Process | None = None
        self._closed = False

    def ask(self, request: bytes, timeout: float) -> bytes:
        if (process := self._process) is None or process.ending is not None:
            process = self._process = _Process()
        if self._closed:
            process.stop()
        try:
            process.connection.send_bytes(request)
            deadline = time.monotonic() + timeout
            while (left := deadline - time.monotonic()) > 0:
                if process.connection.poll(min(left, _WATCH_SECONDS)):
                    return process.connection.recv_bytes()
                if process.resident_bytes() > self._memory:  # a limit on addresses would stop CUDA from starting
                    process.stop()
                    raise WorkerError("crash", f"it took more than {self._memory / 2**30:.3g} GiB of memory")
        except (EOFError, OSError):
            code, printed = process.stop()
            raise WorkerError("crash", _death(code, printed.rpartition("\n")[2].strip()), printed) from None
        process.stop()
        raise WorkerError("timeout", f"did not finish in {timeout:.3g} s")

    def restart(self) -> None:
        if self._process is not None:
            self._process.stop()

    def close(self) -> None:
        self._closed = True
        self.restart()


def _death(code: int, last_words: str) -> str:
    if code >= 0:
        return f"its process exited with status {code}" + (
            f": {without_scratch_folders(last_words)[:200]}" if last_words else ""
        )
    hint = ", perhaps for lack of memory" if -code == signal.SIGKILL else ""
    return f"its process died of {signal.Signals(-code).name}{hint}"
