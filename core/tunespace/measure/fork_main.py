"""The process that imports TVM once and forks workers from itself, each in milliseconds.

Python's own forkserver would re-run the user's `__main__` in every worker.
"""

import ctypes
import importlib
import os
import pickle
import shutil
import signal
import socket
import sys
import tempfile
import warnings
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

from tunespace.environment import hidden
from tunespace.errors import TunespaceError, summary, traceback_of

_PR_SET_PDEATHSIG = 1


def serve(control: socket.socket, folder: Path) -> None:
    """Answer "fork" with a worker's pid, and "stop PID" with how it ended, until the parent goes away."""
    workers: set[int] = set()
    try:
        with hidden("torch", "pandas", "sklearn"), suppress(Exception):  # a worker's first job reports it
            for module in ("tunespace.search.loop", "tunespace.graph.checking.running", "xgboost"):
                importlib.import_module(module)
        while True:
            message, descriptors, _, _ = socket.recv_fds(control, 64, 1)
            if not message:
                return
            if message == b"fork":
                if (answer := os.fork()) == 0:
                    control.close()
                    _work(Connection(descriptors[0]), folder)
                os.close(descriptors[0])
                workers.add(answer)
            else:
                workers.discard(pid := int(message.split()[1]))
                answer = _stop(pid)
            control.sendall(str(answer).encode())
    except ConnectionError:
        pass
    finally:
        for pid in workers:
            _stop(pid)
        shutil.rmtree(folder, ignore_errors=True)


def _stop(pid: int) -> int:
    for kill in (os.killpg, os.kill):  # the group holds the worker's compilers
        with suppress(ProcessLookupError, PermissionError):
            kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _work(connection: Connection, folder: Path) -> NoReturn:
    try:
        os.setsid()
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            with suppress(OSError):  # if memory runs out before the parent notices, the kernel takes a worker
                Path("/proc/self/oom_score_adj").write_text("1000")
        # What a killed worker leaves behind is removed with the server's folder.
        os.environ["TMPDIR"] = tempfile.tempdir = str(folder)
        if not os.environ.get("TUNESPACE_DEBUG"):
            log = os.open(folder / f"{os.getpid()}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
            os.dup2(log, 1)
            os.dup2(log, 2)
        while True:
            connection.send_bytes(_answer(connection.recv_bytes()))
    finally:
        os._exit(0)


def _answer(request: bytes) -> bytes:
    """Run one job. The answer is (outcome, value, warnings), where only "ok" has the job's own value."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            path, call = pickle.loads(request)
            sys.path += [folder for folder in path if folder not in sys.path]
            function, arguments = pickle.loads(call)
            outcome, value = "ok", function(*arguments)
        except TunespaceError as error:
            outcome, value = "refused", str(error)
        except Exception as error:
            if os.environ.get("TUNESPACE_DEBUG"):
                sys.excepthook(type(error), error, error.__traceback__)
            outcome, value = "error", (summary(error), traceback_of(error))
    notes = [str(warning.message) for warning in caught if warning.category is UserWarning]
    return pickle.dumps((outcome, value, notes))


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])), Path(sys.argv[2]))
