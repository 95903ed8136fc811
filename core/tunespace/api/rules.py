"""The components that work on a schedule: schedule rules, postprocessors and mutators."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from tvm.s_tir import Schedule, Trace

from tunespace.api.block import Block
from tunespace.api.component import Declined, FamilyMember
from tunespace.api.intrinsics import IntrinGroup
from tunespace.api.target import Numerics, Target


@dataclass(frozen=True)
class Context:
    """What a component may know about the space that it runs in."""

    target: Target
    numerics: Numerics = field(default_factory=Numerics)
    intrin_groups: tuple[IntrinGroup, ...] = ()
    """The intrinsic groups that serve the target and belong to this family."""


@dataclass(frozen=True)
class BaseRule(FamilyMember):
    """What schedule rules and kernel rules share: either can be the anchor of a family."""

    family_suffix: ClassVar[str] = ""
    """An anchor's family is named `plugin/suffix`, or just `plugin` without a suffix."""
    promise: ClassVar[int] = 0
    """When nothing may be measured, the guess comes from the applicable anchor with the highest promise."""


@dataclass(frozen=True)
class ScheduleRule(BaseRule):
    """Transforms one block of a schedule. The values that it samples become the decisions that the search tunes."""

    kind: ClassVar[str] = "schedule rule"
    anchor: ClassVar[bool] = True
    """An anchor starts a family that competes with the others. Any other rule is shared by families."""
    whole_function: ClassVar[bool] = False
    """If true, the rule is offered the root block once, instead of each block in turn."""
    needs_intrinsics: ClassVar[bool] = False
    """If true, the rule stays out of a space in which no intrinsic group joins its family."""

    def apply(self, sch: Schedule, block: Block, context: Context) -> Sequence[Schedule] | Declined:
        """Return one sketch for each way to schedule `block`. `sch` is a private copy, thrown away on a decline."""
        raise NotImplementedError

    def intrin_groups(self) -> Sequence[IntrinGroup]:
        """Return the intrinsic groups that the rule makes itself. Another process needs them to replay its traces."""
        return ()


@dataclass(frozen=True)
class Postproc(FamilyMember):
    """Finishes a schedule whose decisions have been sampled, or rejects it."""

    kind: ClassVar[str] = "postprocessor"

    def apply(self, sch: Schedule, context: Context) -> Declined | None:
        """Change `sch` in place and return None, or return the reason for rejecting it."""
        raise NotImplementedError


@dataclass(frozen=True)
class Mutator(FamilyMember):
    """Makes a neighbour of a trace, for the evolutionary search."""

    kind: ClassVar[str] = "mutator"
    weight: float = 1.0
    """How often this mutator is drawn, relative to the family's other mutators."""

    def __post_init__(self) -> None:
        if not self.weight >= 0:
            raise ValueError("weight must not be negative")

    def apply(self, trace: Trace, rng: random.Random, context: Context) -> Trace | None:
        """Return the changed trace, or None if this trace holds nothing to change."""
        raise NotImplementedError
