"""Text files as people save them: any common encoding, any line ending."""

import codecs
import os
from contextlib import suppress
from pathlib import Path

from tunespace.errors import TunespaceError

MAX_BYTES = 16 << 20
"""The largest space file, target file or workload script that is read."""

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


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
        text = data.decode(_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise TunespaceError(f"{what} {path}, line {line}: not UTF-8 text; save the file as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n").lstrip("\ufeff")


def write_text(path: Path, text: str, what: str) -> None:
    """All or nothing: a reader, or a crash, never meets half of the file."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.part")
    try:
        with draft.open("wb") as file:
            file.write(text.encode())
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        with suppress(OSError):
            draft.unlink()
        raise TunespaceError(
            f"cannot write {what} {path}: {error.strerror}; check the path and the free space"
        ) from None


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    if b"\0" in data[:2]:  # UTF-16 without a mark: these formats all start with an ASCII character
        return "utf-16-be" if data[0] == 0 else "utf-16-le"
    return "utf-8"
