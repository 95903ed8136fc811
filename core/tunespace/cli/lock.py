"""`tunespace lock`"""

from pathlib import Path
from typing import Annotated

import typer

from tunespace.cli import flags
from tunespace.cli.output import emit, say
from tunespace.errors import LockMismatch, TunespaceError


def lock(
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Where to write (tunespace.lock).")
    ] = None,
    check: Annotated[Path | None, typer.Option(metavar="FILE", help="Compare a lock with what is installed.")] = None,
    target: flags.Target = None,
    lock: flags.Lock = None,
    rule_set: flags.RuleSet = None,
    space: flags.SpaceFile = None,
    only: flags.Only = None,
    without: flags.Without = None,
    settings: flags.Set = None,
    json: flags.Json = False,
) -> None:
    """Pin the resolved space in a file, or check that a pinned one can still be had."""
    if check is None:
        output = output or Path("tunespace.lock")
        found = flags.resolved(target, lock, rule_set, space, only, without, settings)
        found.write_lock(output)
        emit({"hash": found.hash, "file": output}) if json else say(f"wrote {output}: space {found.hash}")
        return
    if output or lock:
        raise TunespaceError("--check reads a lock and writes none; leave out --output and --lock")
    try:
        found = flags.resolved(target, check, rule_set, space, only, without, settings)
    except LockMismatch as mismatch:
        emit({"matches": False, "changes": mismatch.changes}) if json else say(str(mismatch))
        raise typer.Exit(1) from None
    emit({"matches": True, "changes": [], "hash": found.hash}) if json else say(f"{check} matches: space {found.hash}")
