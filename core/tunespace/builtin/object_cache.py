"""Compiled objects on disk. Any number of processes may share the folder, and it may be deleted at any time."""

import fcntl
import hashlib
import os
import tempfile
import threading
import warnings
from collections.abc import Callable
from pathlib import Path

import tvm

_CHECKSUM_BYTES = 32

_lock = threading.Lock()
_loaded: dict[str, tvm.runtime.Module] = {}
"""One module for each object, so that a library whose kernels share an object links it once."""


def default_folder() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("TUNESPACE_CACHE") or Path(base, "tunespace"))


def cached_object(key: str, make: Callable[[], bytes], folder: Path | None) -> tvm.runtime.Module:
    name = hashlib.sha256(key.encode()).hexdigest()[:32]
    content = cached_bytes((folder or default_folder()) / f"{name}.object", make)
    with _lock, tempfile.NamedTemporaryFile(suffix=".o") as file:
        if name not in _loaded:
            Path(file.name).write_bytes(content)
            _loaded[name] = tvm.runtime.load_static_library(file.name, [])
        return _loaded[name]


def cached_bytes(path: Path, make: Callable[[], bytes]) -> bytes:
    """Whoever comes while another makes it waits for that one. An entry that a crash cut short is made again."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("a+b" if os.access(path.parent, os.W_OK) else "rb")
    except OSError as error:
        warnings.warn(f"cannot keep compiled kernels in {path.parent}: {error.strerror}", stacklevel=1)
        return make()
    with file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(0)
        checksum, content = file.read(_CHECKSUM_BYTES), file.read()
        if checksum == hashlib.sha256(content).digest():
            return content
        content = make()
        try:
            os.ftruncate(file.fileno(), 0)
            os.write(file.fileno(), hashlib.sha256(content).digest() + content)
        except OSError as error:
            warnings.warn(f"cannot keep compiled kernels in {path.parent}: {error.strerror}", stacklevel=1)
        return content
