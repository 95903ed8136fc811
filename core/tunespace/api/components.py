"""What plugins contribute. A component is a frozen dataclass whose fields are its options."""

from __future__ import annotations

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import TYPE_CHECKING, Any, ClassVar

from tvm.s_tir import Schedule, Trace

from tunespace.api.block import Block
from tunespace.api.target import Numerics, Target

if TYPE_CHECKING:
    from tunespace.api.intrinsics import IntrinGroup

EVERY_FAMILY = ("*",)
"""The `applies_to` of a component that serves the families of all plugins."""

OUTSIDE_LOCK = {"outside_lock": True}
"""The `metadata` of a field that changes no candidate, such as a folder or a number of processes."""


@dataclass(frozen=True)
class Declined:
    """A "no" with its reason. It is false, so `condition or Declined("why")` reads as it should."""

    reason: str

    def __bool__(self) -> bool:
        return False


class Phase(IntEnum):
    """The coarse order of rules, and of postprocessors. `before` and `after` refine it."""

    PREPARE = 0
    MAIN = 1
    FINISH = 2
    VERIFY = 3


@dataclass(frozen=True)
class Context:
    """What a component may know of the space that it runs in."""

    target: Target
    numerics: Numerics = field(default_factory=Numerics)
    intrin_groups: tuple[IntrinGroup, ...] = ()
    """The groups that serve the target and apply to this family."""


@dataclass(frozen=True)
class Component:
    """The base of every contribution. Raise ValueError in `__post_init__` to refuse an option's value."""

    name: str = ""

    kind: ClassVar[str] = "component"
    phase: ClassVar[Phase] = Phase.MAIN
    before: ClassVar[tuple[str, ...]] = ()
    """Components that this one precedes, if they are in the space."""
    after: ClassVar[tuple[str, ...]] = ()
    """Components that this one follows, if they are in the space."""
    requires: ClassVar[tuple[str, ...]] = ()
    """Components that come into the space with this one, and that it cannot do without."""
    replaces: ClassVar[tuple[str, ...]] = ()
    """Components that leave the space when this one is in it."""
    applies_to: ClassVar[tuple[str, ...]] = ()
    """The plugins or families, besides its own plugin's, that a shared component joins."""
    promise: ClassVar[int] = 0
    """Of the anchors that serve a function, the one with the most gives the guess when nothing may be measured."""
    opt_in: ClassVar[bool] = False
    """Stay out of a space unless a rule set, `only` or `requires` names this component."""

    def serves(self, target: Target) -> bool | Declined:
        """True, or why this component is of no use on `target`."""
        return True

    def needed_numerics(self) -> tuple[str, ...]:
        """Fields of `Numerics` that options which the user has set turn on, for the whole space."""
        return ()


@dataclass(frozen=True)
class ScheduleRule(Component):
    """Transforms one block of a schedule. Its samples become the decisions that the search tunes."""

    kind: ClassVar[str] = "schedule rule"
    anchor: ClassVar[bool] = True
    """An anchor starts a family that competes with the others. Any other rule is shared by families."""
    family_suffix: ClassVar[str] = ""
    """An anchor's family is `plugin`, or `plugin/suffix`."""
    whole_function: ClassVar[bool] = False
    """Be offered the root block, once, instead of each block in turn."""
    needs_intrinsics: ClassVar[bool] = False
    """Stay out of a space in which no intrinsic group applies to this rule."""

    def apply(self, sch: Schedule, block: Block, context: Context) -> Sequence[Schedule] | Declined:
        """One sketch for each way to schedule `block`. `sch` is a private copy, thrown away on a decline."""
        raise NotImplementedError

    def intrin_groups(self) -> Sequence[IntrinGroup]:
        """Groups that the rule makes for itself. Replaying its traces in another process needs them."""
        return ()


@dataclass(frozen=True)
class Postproc(Component):
    """Finishes a schedule whose decisions have been sampled, or rejects it."""

    kind: ClassVar[str] = "postprocessor"

    def apply(self, sch: Schedule, context: Context) -> Declined | None:
        raise NotImplementedError


@dataclass(frozen=True)
class Mutator(Component):
    """Makes a neighbour of a trace, for the evolutionary search."""

    kind: ClassVar[str] = "mutator"
    weight: float = 1.0
    """How often it is drawn, relative to the family's other mutators."""

    def __post_init__(self) -> None:
        if not self.weight >= 0:
            raise ValueError("weight must not be negative")

    def apply(self, trace: Trace, rng: random.Random, context: Context) -> Trace | None:
        """The changed trace, or None if this trace holds nothing to change."""
        raise NotImplementedError


@dataclass(frozen=True)
class NamedTarget(Component):
    """A target that users can ask for by name."""

    kind: ClassVar[str] = "target"
    attributes: Mapping[str, Any] = field(default_factory=dict)
    """As in `Target.attributes`."""
    rule_set: str | None = None
    """The rule set that this target uses unless the user names another."""


@dataclass(frozen=True)
class RuleSet(Component):
    """A named selection of components, with options for them and for the search."""

    kind: ClassVar[str] = "rule set"
    components: tuple[str, ...] = ()
    """Names of components, or of whole plugins."""
    options: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """Option values by component name."""
    search: Mapping[str, Any] = field(default_factory=dict)
    """Defaults for the search options."""
    ordered: bool = False
    """Make one family of all the components, in the order given, as stock MetaSchedule does."""


def require_positive(component: Component, *options: str) -> None:
    """For `__post_init__`: each option is a positive number, or a tuple of at least one."""
    for option in options:
        value = getattr(component, option)
        values = value if isinstance(value, tuple) else (value,)
        if not values or min(values) <= 0:
            raise ValueError(f"{option} must hold positive numbers, not {list(values)}")
