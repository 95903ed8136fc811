"""Writing to the terminal. Names come from files and stores, so they are shown as text and nothing more."""

import json
import os
import re
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, TextIO

if TYPE_CHECKING:
    from tunespace.space.outcomes import Fault

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_document: list[TextIO] = []


def protect_stdout() -> None:
    """Keep stdout for one JSON document. Whatever else is printed, by a plugin or by C++, goes to stderr."""
    sys.stdout.flush()
    _document.append(os.fdopen(os.dup(1), "w"))
    os.dup2(2, 1)


def emit(document: Any) -> None:
    stream = _document[0] if _document else sys.stdout
    print(json.dumps(document, indent=2, default=str), file=stream, flush=True)


def printable(text: str) -> str:
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def say(text: str = "") -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(printable(text).encode(encoding, "backslashreplace").decode(encoding), flush=True)


def note(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def some_of(names: list[str], most: int) -> str:
    """The first names of a list, and dots if there are more."""
    return ", ".join(names[:most] + ["..."] * (len(names) > most))


def show_faults(faults: "Sequence[Fault]", *, traceback: bool) -> None:
    for fault in faults:
        note(f"{fault.traceback}\nerror: {fault.message}".lstrip() if traceback else f"error: {fault.message}")
    if not traceback and any(fault.traceback for fault in faults):
        note("Add --traceback to see how it came there, or --in-process to stop at a breakpoint().")


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print aligned columns. A name is never wrapped or cut, so that it can be copied or searched for."""
    cells = [list(header), *([printable(str(cell)).replace("\n", " ") for cell in row] for row in rows)]
    widths = [max(len(row[i]) for row in cells) for i in range(len(header))]
    for row in cells:
        say("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
