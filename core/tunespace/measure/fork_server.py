"""The parent's end of the fork server, which starts worker processes. `fork_main.py` is the server itself."""

import atexit
import os
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from tunespace.errors import TunespaceError


class ForkServer:
    """Starts and stops workers. The server ends, and takes them with it, when this process does."""

    def __init__(self) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="tunespace-"))
        self._control, theirs = socket.socketpair()
        self._lock = threading.Lock()
        self._owner = os.getpid()
        path = os.pathsep.join(folder or str(Path.cwd()) for folder in sys.path)
        # A process can fork safely only while it has one thread, and workers are parallel enough.
        environment = {**os.environ, "PYTHONPATH": path, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        environment.pop("TVM_NUM_THREADS", None)  # the target says how many threads its kernels have
        with theirs:
            self._server = subprocess.Popen(
                [sys.executable, "-P", "-m", "tunespace.measure.fork_main", str(theirs.fileno()), str(self._folder)],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                env=environment,
                start_new_session=True,  # Ctrl-C is for the parent to handle
            )
        atexit.register(self.close)

    @property
    def is_alive(self) -> bool:
        return self._owner == os.getpid() and self._server.poll() is None

    def fork(self) -> tuple[int, Connection]:
        ours, theirs = socket.socketpair()
        with theirs:
            pid = self._ask(b"fork", [theirs.fileno()])
        return pid, Connection(ours.detach())

    def stop(self, pid: int) -> tuple[int, str]:
        """Kill a worker if it still lives. Returns its exit code and the end of what it printed."""
        code, last = self._ask(f"stop {pid}".encode(), []), ""
        with suppress(OSError):
            log = self._folder / f"{pid}.log"
            last = log.read_bytes()[-4096:].decode(errors="replace").strip()
            log.unlink()
        return code, last

    def close(self) -> None:
        self._control.close()
        with suppress(subprocess.TimeoutExpired):
            self._server.wait(0.5)

    def _ask(self, message: bytes, descriptors: list[int]) -> int:
        with self._lock:
            try:
                socket.send_fds(self._control, [message], descriptors)
                return int(self._control.recv(64))
            except (OSError, ValueError):
                raise TunespaceError("the process that starts workers has died; run `tunespace doctor`") from None


_shared: list[ForkServer] = []


def fork_server() -> ForkServer:
    """This process's fork server. Call it early: the server then imports TVM while the caller does."""
    if not _shared or not _shared[0].is_alive:
        _shared[:] = [ForkServer()]
    return _shared[0]
