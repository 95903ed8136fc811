"""NVIDIA's tensor cores through WMMA and `mma.sync`: groups, their tiling, a pipelined kernel, the classic rules."""

from tunespace.api import IntrinGroup, Postproc, Rule, RuleSet, hookimpl
from tunespace_tensorcore_wmma import classic
from tunespace_tensorcore_wmma.groups import GROUPS
from tunespace_tensorcore_wmma.mma import MMA_GROUPS, PipelinedMma
from tunespace_tensorcore_wmma.tiling import WmmaTiling

TUNESPACE_API = 1


@hookimpl
def tunespace_rules() -> list[Rule]:
    return [WmmaTiling(), PipelinedMma(), *classic.RULES]


@hookimpl
def tunespace_postprocs() -> list[Postproc]:
    return classic.POSTPROCS


@hookimpl
def tunespace_intrin_groups() -> list[IntrinGroup]:
    return [*GROUPS, *MMA_GROUPS]


@hookimpl
def tunespace_rule_sets() -> list[RuleSet]:
    return [classic.RULE_SET]
