"""`tunespace export`"""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tunespace.cli import flags
from tunespace.cli.output import emit, say
from tunespace.errors import TunespaceError
from tunespace.store.store import DEFAULT_PATH
from tunespace.units import duration

if TYPE_CHECKING:
    from tunespace.operations.export import Export


def export(
    workload: flags.OneWorkload,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The shared library to write.")],
    target: flags.Target = None,
    lock: flags.Lock = None,
    db: Annotated[
        Path | None, typer.Option("--db", metavar="FILE", help=f"The store; by default {DEFAULT_PATH}.")
    ] = None,
    jobs: flags.Jobs = None,
    space: flags.SpaceFile = None,
    settings: flags.Set = None,
    shape: flags.Shape = None,
    dim: flags.Dim = None,
    require_tuned: flags.RequireTuned = False,
    json: flags.Json = False,
) -> None:
    """Write one shared library with the store's best kernels. It runs under TVM's runtime alone."""
    from tunespace.measure.fork_server import fork_server

    if db is not None and not db.expanduser().exists():
        raise TunespaceError(f"cannot open the store {db}: there is no such file; check the path")
    fork_server()
    found = flags.resolved(target, lock, None, space, None, None, settings)
    from tunespace.operations import export as operation

    (model,) = flags.models([workload], found.target, shape, dim)
    exported = operation.export(model, output, found, db=db or DEFAULT_PATH, require_tuned=require_tuned, jobs=jobs)
    emit(asdict(exported)) if json else show_export(exported)


def show_export(exported: Export) -> None:
    for function in exported.fallbacks:
        say(str(function))
    calls = f"{exported.tuned_calls:g} of {exported.calls:g} calls"
    share = f"{calls} are tuned, {exported.tuned_share:.1%} of the arithmetic"
    latency = "" if exported.seconds is None else f"; one run takes {duration(exported.seconds)}"
    say(f"wrote {exported.path}: {share}{latency}")
