"""Mutators that every family shares."""

import random
from dataclasses import dataclass

from tvm.s_tir import Trace
from tvm.s_tir import meta_schedule as ms

from tunespace.api import EVERY_FAMILY, Context, Mutator
from tunespace.kit import TvmMutator


@dataclass(frozen=True)
class MutateChoice(Mutator):
    """Change one categorical decision, most often to a neighbouring option."""

    name: str = "mutate-choice"

    applies_to = EVERY_FAMILY

    def apply(self, trace: Trace, rng: random.Random, context: Context) -> Trace | None:
        choices = [x for x in trace.insts if x.kind.name == "SampleCategorical" and len(x.attrs[0]) > 1]
        if not choices:
            return None
        choice = rng.choice(choices)
        current = int(trace.get_decision(choice))
        others = [x for x in range(len(choice.attrs[0])) if x != current]
        (decision,) = rng.choices(others, [1 / abs(x - current) for x in others])
        return trace.with_decision(choice, decision, remove_postproc=True)


@dataclass(frozen=True)
class MutateTileSize(TvmMutator):
    """Move a factor between two levels of a perfect tiling."""

    name: str = "mutate-tile-size"
    weight: float = 0.9

    applies_to = EVERY_FAMILY

    def create(self, context: Context) -> ms.Mutator:
        return ms.mutator.MutateTileSize()


@dataclass(frozen=True)
class MutateUnroll(TvmMutator):
    """Change the number of unrolled steps."""

    name: str = "mutate-unroll"
    weight: float = 0.1

    applies_to = EVERY_FAMILY

    def create(self, context: Context) -> ms.Mutator:
        return ms.mutator.MutateUnroll()

    def apply(self, trace: Trace, rng: random.Random, context: Context) -> Trace | None:
        # TVM's mutator aborts on an unroll hint that is a constant, or a choice of one.
        sampled = {x.outputs[0] for x in trace.insts if x.kind.name == "SampleCategorical" and len(x.attrs[0]) > 1}
        hints = [x for x in trace.insts if x.kind.name == "Annotate" and "unroll_" in str(x.attrs[0])]
        return super().apply(trace, rng, context) if all(x.inputs[1] in sampled for x in hints) else None
