"""`tunespace explain`"""

from dataclasses import asdict
from textwrap import fill
from typing import TYPE_CHECKING, Annotated

import typer

from tunespace.cli import flags
from tunespace.cli.output import emit, say, show_faults, some_of
from tunespace.units import counted

if TYPE_CHECKING:
    from tunespace.operations.explain import Explanation, PassAnswer

_REASONS_SHOWN = _NAMES_SHOWN = 3


def explain(
    workload: flags.OneWorkload,
    target: flags.Target = None,
    lock: flags.Lock = None,
    samples: Annotated[
        int, typer.Option(metavar="N", help="How many candidates of each family to draw, to see what is rejected.")
    ] = 12,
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
    in_process: flags.InProcess = False,
    traceback: flags.Traceback = False,
    json: flags.Json = False,
) -> None:
    """Say what each rule does with a workload, or why not.

    For a model, it also says what each graph pass does. It needs no device and no compiler.
    """
    from tunespace.measure.fork_server import fork_server

    fork_server()
    found = flags.resolved(target, lock, rule_set, space, only, without, settings)
    from tunespace.operations import explain as operation

    (model,) = flags.models([workload], found, shape, dim)
    answer = operation.explain(model, found, task=task, samples=samples, seed=seed, jobs=jobs, in_process=in_process)
    if json:
        emit({"target": found.target.name, "space": found.hash, **asdict(answer)})
    else:
        _show_passes(answer.passes)
    if not answer.families:
        say("Name a task with --task, from `tunespace tasks`, to see what the rules make of it.")
    elif not json:
        say(f"{answer.workload} for {found.target.name}")
        _show_rules(answer)
    show_faults(answer.faults, traceback=traceback)
    if answer.faults:
        raise typer.Exit(1)


def _show_rules(answer: "Explanation") -> None:
    from tunespace.operations.explain import EVERY_BLOCK
    from tunespace.space.selection import NOT_NAMED

    width = max(len(rule.rule) + len(rule.plugin) for rule in answer.rules) + 3
    for block in dict.fromkeys(rule.block for rule in answer.rules):
        say("\n" + {EVERY_BLOCK: "not in the space", "root": "whole function"}.get(block, f"block {block}"))
        verdicts = [rule for rule in answer.rules if rule.block == block]
        names = [verdict.rule for verdict in verdicts]
        for verdict in sorted(verdicts, key=lambda verdict: names.index(verdict.rule)):
            who = f"{verdict.rule} ({verdict.plugin})"
            outcome = "applied" if verdict.applied else f"no: {verdict.reason}"
            where = f" (in {some_of(verdict.families, _NAMES_SHOWN)})" if names.count(verdict.rule) > 1 else ""
            if verdict.reason != NOT_NAMED:
                say(f"  {who:{width}}  {outcome}{where}")
        if unnamed := [verdict.rule for verdict in verdicts if verdict.reason == NOT_NAMED]:
            _say_wrapped(f"  not named by the rule set or by --only: {', '.join(unnamed)}")
    say()
    empty = [family.name for family in answer.families if not family.size and not family.postprocessors]
    for family in (family for family in answer.families if family.name not in empty):
        say(f"family {family.name}: {'' if family.exact else 'at most '}{counted(family.size, 'candidate')}")
        for judge in family.postprocessors:
            say(f"  {judge.component} ({judge.plugin}) rejects {judge.share:.0%} of {family.samples:,}")
            for reason in judge.reasons[:_REASONS_SHOWN]:
                example = ", such as candidate {candidate}" if reason["candidate"] else ""
                say(("    {count:,} x {reason}" + example).format_map(reason))
    if empty:
        _say_wrapped(f"families without candidates: {', '.join(empty)}")


def _say_wrapped(text: str) -> None:
    say(fill(text, 100, subsequent_indent="    ", break_on_hyphens=False))


def _show_passes(passes: "list[PassAnswer]") -> None:
    for name in dict.fromkeys((answer.name, answer.plugin) for answer in passes):
        say("pass {} ({})".format(*name))
        for answer in (answer for answer in passes if answer.name == name[0]):
            where = f", {answer.count} x: {some_of(answer.nodes, _NAMES_SHOWN)}" if answer.nodes else ""
            say(f"  {'applied' if answer.applied else 'no'}: {answer.reason}{where}")
    if passes:
        say()
