"""Reading text files as people save them, and writing files so that they appear whole or not at all.

`json.detect_encoding` tells UTF-8, UTF-16 and UTF-32 apart in any text that starts with a mark or with ASCII.
"""

import io
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tunespace.errors import TunespaceError

MAX_BYTES = 16 << 20
"""The largest space file, target file or workload script that is read."""

MAX_LINE = 64 << 20
"""The most characters in one line of an imported database. The file itself may be of any size."""


def read_text(path: Path, what: str) -> str:
    """The file's text with "\\n" line ends. `what` names the file's role in error messages."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise TunespaceError(f"cannot read {what} {path}: {error.strerror}; check the path") from None
    if len(data) > MAX_BYTES:
        raise TunespaceError(f"{what} {path} is larger than the limit of {MAX_BYTES >> 20} MiB")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise TunespaceError(f"{what} {path}, line {line}: not UTF-8 text; save the file as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n").lstrip("\ufeff")


def read_lines(path: Path, what: str) -> Iterator[tuple[int, str]]:
    """Each line that is not blank, with its number, without holding the file. A bad byte spoils only its line."""
    try:
        with path.open("rb") as raw:
            text = io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)), errors="replace")
            for number, line in enumerate(iter(lambda: text.readline(MAX_LINE + 1), ""), 1):
                if len(line) > MAX_LINE:
                    raise TunespaceError(f"{what} {path}, line {number}: longer than the limit of {MAX_LINE >> 20} MiB")
                if line := line.lstrip("\ufeff").strip():
                    yield number, line
    except OSError as error:
        raise TunespaceError(f"cannot read {what} {path}: {error.strerror}; check the path") from None


def write_text(path: Path, text: str, what: str) -> None:
    with replacing(path, what) as draft:
        draft.write_bytes(text.encode(errors="backslashreplace"))


@contextmanager
def replacing(path: Path, what: str) -> Iterator[Path]:
    """Yield the path of a draft, which becomes `path` once it is written. Nobody ever meets half of the file."""
    require_writable(path, what)
    real = path.resolve()  # a link stays a link
    draft = real.with_name(f".{real.name[:100]}.{os.getpid()}.part")
    try:
        yield draft
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        draft.replace(real)
    except OSError as error:
        raise TunespaceError(
            f"cannot write {what} {path}: {error.strerror}; check the path and the free space"
        ) from None
    finally:
        with suppress(OSError):
            draft.unlink()


def require_writable(path: Path, what: str) -> None:
    if not path.resolve().parent.is_dir():
        raise TunespaceError(f"cannot write {what} {path}: its folder does not exist; check the path")
    if path.exists() and not path.is_file():
        raise TunespaceError(f"cannot write {what} {path}: it is not a regular file; name one")
