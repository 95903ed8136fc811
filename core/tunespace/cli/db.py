"""`tunespace db ...`"""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from tunespace.cli import flags
from tunespace.cli.output import duration, emit, say, table
from tunespace.store import DEFAULT_PATH, Store, Summary

app = typer.Typer(no_args_is_help=True, help="Look into a store.", rich_markup_mode=None)


def _describe(x: Summary) -> dict[str, Any]:
    identity = {
        "name": x.name,
        "fingerprint": x.key.workload,
        "target": x.target_name,
        "device": x.key.device,
    }
    return {**identity, "records": x.records, "best_seconds": x.best_seconds}


@app.command("list")
def list_workloads(db: flags.Db = DEFAULT_PATH, json: flags.Json = False) -> None:
    """List each workload and target with its records and best time."""
    with Store(db) as store:
        found = store.summaries()
    if json:
        emit({"workloads": [_describe(x) for x in found]})
    else:
        rows = [
            (x.name, x.key.workload[:8], x.target_name, x.key.device, x.records, duration(x.best_seconds))
            for x in found
        ]
        table(("workload", "fingerprint", "target", "device", "records", "best"), rows)


@app.command()
def show(
    workload: Annotated[
        str | None,
        typer.Argument(metavar="[WORKLOAD]", help="A name or fingerprint from `db list`, or a workload."),
    ] = None,
    target: Annotated[
        str | None, typer.Option("--target", metavar="TARGET", help="Only this target's records.")
    ] = None,
    top: Annotated[int, typer.Option(metavar="N", min=1, help="How many of the fastest records to show.")] = 10,
    db: flags.Db = DEFAULT_PATH,
    script: flags.Script = False,
    trace: flags.Trace = False,
    source: flags.Source = False,
    json: flags.Json = False,
) -> None:
    """Show the fastest records of a workload, and its failures."""
    from tunespace.operations.browsing import best_result, failures_of, find_summaries

    documents = []
    with Store(db) as store:
        for summary in find_summaries(store, workload, target):
            fastest = [asdict(x) for x in store.fastest(summary.key, limit=top)]
            wants_text = fastest and (script or trace or source)
            texts = (
                flags.texts(best_result(store, summary), script=script, trace=trace, source=source)
                if wants_text
                else {}
            )
            documents.append(
                {**_describe(summary), "fastest": fastest, "failures": failures_of(store, summary), **texts}
            )
    if json:
        emit({"workloads": documents})
        return
    for x in documents:
        say(f"{x['name']} for {x['target']} on {x['device']}: {x['records']} records")
        rows = [(duration(r["seconds"]), r["family"], r["candidate"], r["space"][:12]) for r in x["fastest"]]
        table(("time", "family", "candidate", "space"), rows)
        for failure in x["failures"][:top]:
            say("{count} x {class}: {reason} ({component})".format_map(failure))
        for name in ("script", "trace", "source"):
            if name in x:
                say(f"--- {name} ---\n{x[name]}")
        say()


@app.command()
def lock(
    space: Annotated[str, typer.Argument(metavar="SPACE", help="The start of a space's hash, from `db show`.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE")] = Path("tunespace.lock"),
    db: flags.Db = DEFAULT_PATH,
    json: flags.Json = False,
) -> None:
    """Write out the lock of the space that a record came from."""
    from tunespace.operations.browsing import write_stored_lock

    with Store(db) as store:
        found = write_stored_lock(store, space, output)
    emit({"hash": found, "file": output}) if json else say(f"wrote {output}: space {found}")
