"""`tunespace tune`"""

from __future__ import annotations

import time as clock
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tunespace.cli import flags
from tunespace.cli.output import duration, emit, rate, say
from tunespace.store import DEFAULT_PATH

if TYPE_CHECKING:
    from tunespace.operations.tuning import TaskReport


def tune(
    workloads: Annotated[list[str], typer.Argument(metavar="WORKLOAD...", help=flags.WORKLOAD_HELP)],
    target: flags.Target = None,
    lock: flags.Lock = None,
    trials: Annotated[int | None, typer.Option(metavar="N", help="Trials in all; stored ones count.")] = None,
    time: Annotated[str | None, typer.Option(metavar="60s", help="Start no candidate after this long.")] = None,
    seed: flags.Seed = 0,
    db: flags.Db = DEFAULT_PATH,
    jobs: flags.Jobs = None,
    rule_set: flags.RuleSet = None,
    space: flags.SpaceFile = None,
    only: flags.Only = None,
    without: flags.Without = None,
    settings: flags.Set = None,
    script: flags.Script = False,
    trace: flags.Trace = False,
    source: flags.Source = False,
    json: flags.Json = False,
) -> None:
    """Search for the fastest kernel of each workload. Running it again resumes."""
    from tunespace.workers import nursery

    started = clock.monotonic()
    nursery()
    found = flags.resolved(target, lock, rule_set, space, only, without, settings)
    from tunespace.cli.progress import SearchProgress
    from tunespace.operations.tuning import search_options, tune_tasks
    from tunespace.workloads import load_workloads

    options = search_options(found, {"trials": trials, "time": time})
    weighted = [(x, 1.0) for given in workloads for x in load_workloads(given)]
    with SearchProgress(options.trials if len(weighted) == 1 else None, started) as progress:
        run = tune_tasks(weighted, found, options, seed=seed, db=db, jobs=jobs, observer=progress, started=started)
    tasks = [_describe(x, script=script, trace=trace, source=source) for x in run.tasks]
    if json:
        context = {
            "target": found.target.name,
            "device": run.device,
            "space": found.hash,
            "seconds": run.seconds,
        }
        emit({**context, "interrupted": run.interrupted, "tasks": tasks})
    for task in tasks:
        if not json or task["best"] is None:  # under --json, `say` writes to stderr
            _show(task)
    if not json:
        ending = "Interrupted after" if run.interrupted else "Took"
        say(f"{ending} {run.seconds:.1f} s on {run.device}; records are in {db}")
    if run.interrupted or any(x.best is None for x in run.tasks):
        raise typer.Exit(130 if run.interrupted else 1)


def _describe(task: TaskReport, **wanted: bool) -> dict[str, Any]:
    best = task.best and {
        "seconds": task.best.seconds,
        "family": task.best.family,
        "throughput": task.best.throughput,
        "bandwidth": sum(x.nbytes for x in task.workload.parameters) / task.best.seconds,
        **flags.texts(task.best, **wanted),
    }
    counts = {"trials": task.trials, "new_trials": task.new_trials, "failures": task.failures}
    return {
        "name": task.workload.name,
        "weight": task.weight,
        **counts,
        "best": best,
        "reasons": task.reasons,
    }


def _show(task: dict[str, Any]) -> None:
    failures = "".join(f", {count} {kind}" for kind, count in task["failures"].items())
    trials = f"{task['trials']} trials ({task['new_trials']} new{failures})"
    if (best := task["best"]) is None:
        say("\n  ".join([f"No valid schedule found for {task['name']} in {trials}", *task["reasons"]]))
        return
    for name in ("script", "trace", "source"):
        if name in best:
            say(f"--- {name} of {task['name']} ---\n{best[name]}\n")
    rates = [(best["throughput"], "FLOP"), (best["bandwidth"], "B")]
    speed = ", ".join(rate(amount, unit) for amount, unit in rates if amount)
    say(f"{task['name']}: {duration(best['seconds'])}, {speed}, family {best['family']}, {trials}")
