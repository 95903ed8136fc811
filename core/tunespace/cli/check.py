"""`tunespace check`"""

from dataclasses import asdict
from typing import Annotated

import typer

from tunespace.cli import flags
from tunespace.cli.output import emit, note, say


def check(
    workload: flags.OneWorkload,
    target: flags.Target = None,
    lock: flags.Lock = None,
    samples: Annotated[int, typer.Option(metavar="N", help="Candidates in all, in turn from each plugin.")] = 16,
    seed: flags.Seed = 0,
    jobs: flags.Jobs = None,
    rule_set: flags.RuleSet = None,
    space: flags.SpaceFile = None,
    only: flags.Only = None,
    without: flags.Without = None,
    settings: flags.Set = None,
    task: flags.OneTask = None,
    shape: flags.Shape = None,
    dim: flags.Dim = None,
    json: flags.Json = False,
) -> None:
    """Compile a sample of candidates to machine code. Needs no device."""
    from tunespace.measure.fork_server import fork_server

    fork_server()
    found = flags.resolved(target, lock, rule_set, space, only, without, settings)
    from tunespace.operations import check as operation

    def show(candidate: operation.Checked) -> None:
        if not json:
            say(f"{candidate.id}  {candidate.family}  {'built' if candidate.built else f'FAILED: {candidate.reason}'}")

    loaded = flags.workload(workload, found, task, shape, dim)
    report = operation.check(loaded, found, samples=samples, seed=seed, jobs=jobs, observer=show)
    for fault in report.faults:
        note(f"error: {fault}")
    if json:
        emit({"workload": loaded.name, "target": found.target.name, "space": found.hash, **asdict(report)})
    if not report.candidates:
        say("\n  ".join([f"No valid schedule found for {loaded.name}", *report.reasons]))
    elif not json:
        built = sum(candidate.built for candidate in report.candidates)
        say(f"{built} of {len(report.candidates)} candidates built for {found.target.name}")
    if not report.passed:
        raise typer.Exit(1)
