"""Calling a compiler or a linker that takes GCC's flags."""

import os
import re
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path


def run_tool(command: Sequence[str], folder: Path | None = None) -> subprocess.CompletedProcess[str]:
    """Run a compiler or a linker in `folder`. If it fails, the RuntimeError holds all that it printed."""
    in_english = {**os.environ, "LC_ALL": "C"}  # its messages are searched for the line that names the error
    done = subprocess.run(command, cwd=folder, env=in_english, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise RuntimeError(f"{Path(command[0]).name} failed:\n{done.stdout}{done.stderr}")
    return done


def undefined_symbols(library: Path, linker: str) -> list[str]:
    """The symbols that a shared library needs, and that neither TVM's runtime nor the system's libraries define."""
    flags = ["-shared", "-Wl,--no-allow-shlib-undefined,--warn-unresolved-symbols,--no-demangle,--no-as-needed"]
    with tempfile.TemporaryDirectory(prefix="tunespace-") as folder:
        said = run_tool([linker, *flags, str(library.resolve()), "-lm", "-ldl", "-pthread", "-o", "out"], Path(folder))
    names = re.findall(r"undefined (?:reference to |reference: |symbol: )[`']?([\w.$]+)", said.stderr)
    return sorted({name for name in names if not name.startswith("TVM")})
