"""The hardware-neutral components, which join every family.

They are the plugin `builtin`. Like any other, it has an entry point, and imports only the contract and the kit.
"""

from tunespace.api import Mutator, Postproc, Rule, hookimpl
from tunespace.space.neutral import mutators, postprocs, rules

TUNESPACE_API = 1
TUNESPACE_SOURCES = ("tunespace.api", "tunespace.kit")


@hookimpl
def tunespace_rules() -> list[Rule]:
    return [rules.InlineElementwise(), rules.DefaultSchedule(), rules.Unroll()]


@hookimpl
def tunespace_postprocs() -> list[Postproc]:
    return [postprocs.ExpandLoopHints(), postprocs.SplitInit(), postprocs.Tensorize(), postprocs.ResourceCheck()]


@hookimpl
def tunespace_mutators() -> list[Mutator]:
    return [mutators.MutateChoice(), mutators.MutateTileSize(), mutators.MutateUnroll()]
