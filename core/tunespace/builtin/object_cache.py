"""Compiled objects on disk. Any number of processes may share the folder, and it may be deleted at any time."""

import fcntl
import hashlib
import hmac
import os
import secrets
import tempfile
import threading
import warnings
from collections.abc import Callable
from pathlib import Path

import tvm

_SIGNATURE_BYTES = 32
_PASSING_KEY = secrets.token_bytes()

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
        signature, content = file.read(_SIGNATURE_BYTES), file.read()
        if signature == _signature(path, content):
            return content
        content = make()
        try:
            os.ftruncate(file.fileno(), 0)
            os.write(file.fileno(), _signature(path, content) + content)
        except OSError as error:
            warnings.warn(f"cannot keep compiled kernels in {path.parent}: {error.strerror}", stacklevel=1)
        return content


def _signature(path: Path, content: bytes) -> bytes:
    """With this user's own key. A stranger's space file may name a folder of objects, which must not be linked."""
    return hmac.digest(_key(default_folder() / "key"), path.name.encode() + content, "sha256")


def _key(path: Path) -> bytes:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if not (key := file.read()):
                file.write(key := secrets.token_bytes())
            return key
    except OSError:
        return _PASSING_KEY
