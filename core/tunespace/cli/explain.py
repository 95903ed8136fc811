"""`tunespace explain`"""

from dataclasses import asdict
from typing import Annotated

import typer

from tunespace.cli import flags
from tunespace.cli.output import emit, say

_REASONS_SHOWN = 3


def explain(
    workload: flags.OneWorkload,
    target: flags.Target = None,
    lock: flags.Lock = None,
    samples: Annotated[int, typer.Option(metavar="N", help="Samples of each family to postprocess.")] = 12,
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
    """Say what each rule did with each block, or why not. Needs no device."""
    from tunespace.measure.fork_server import fork_server

    fork_server()
    found = flags.resolved(target, lock, rule_set, space, only, without, settings)
    from tunespace.operations import explain as operation

    loaded = flags.workload(workload, found, task, shape, dim)
    answer = operation.explain(loaded, found, samples=samples, seed=seed, jobs=jobs)
    if json:
        emit({"workload": loaded.name, "target": found.target.name, "space": found.hash, **asdict(answer)})
        return
    say(f"{loaded.name} for {found.target.name}")
    width = max(len(rule.rule) + len(rule.plugin) for rule in answer.rules) + 3
    for block in dict.fromkeys(rule.block for rule in answer.rules):
        say("\n" + {operation.EVERY_BLOCK: "not in the space", "root": "whole function"}.get(block, f"block {block}"))
        for verdict in (rule for rule in answer.rules if rule.block == block):
            who = f"{verdict.rule} ({verdict.plugin})"
            outcome = "applied" if verdict.applied else f"no: {verdict.reason}"
            say(f"  {who:{width}}  {outcome}")
    say()
    for family in answer.families:
        size = f"{family.size:,} candidate{'' if family.size == 1 else 's'}"
        say(f"family {family.name}: {'' if family.exact else 'at most '}{size}")
        for judge in family.postprocessors:
            say(f"  {judge.component} ({judge.plugin}) rejects {judge.share:.0%} of {family.samples:,}")
            for reason in judge.reasons[:_REASONS_SHOWN]:
                say("    {count:,} x {reason}".format_map(reason))
