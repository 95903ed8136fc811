"""The hardware-neutral components, the back ends and the named cards.

They register through the same hooks as any plugin, and import only `tunespace.api`.
"""

from tunespace.api import Backend, Mutator, NamedTarget, Postproc, Rule, hookimpl
from tunespace.builtin import cards, mutators, postprocs, rules
from tunespace.builtin.cuda import CudaBackend
from tunespace.builtin.llvm import LlvmBackend
from tunespace.builtin.plain import PlainBackend

TUNESPACE_API = 1


@hookimpl
def tunespace_rules() -> list[Rule]:
    return [rules.InlineElementwise(), rules.DefaultSchedule(), rules.Unroll()]


@hookimpl
def tunespace_postprocs() -> list[Postproc]:
    return [
        postprocs.ExpandLoopHints(),
        postprocs.SplitInit(),
        postprocs.Tensorize(),
        postprocs.ResourceCheck(),
    ]


@hookimpl
def tunespace_mutators() -> list[Mutator]:
    return [mutators.MutateChoice(), mutators.MutateTileSize(), mutators.MutateUnroll()]


@hookimpl
def tunespace_targets() -> list[NamedTarget]:
    return cards.CARDS


@hookimpl
def tunespace_backends() -> list[Backend]:
    return [LlvmBackend(), CudaBackend(), PlainBackend()]
