"""One setting of a kernel rule's knobs, as a typed object."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any, Generic, Self, TypeVar

from tunespace.api import Declined, Knobs, KnobSpace, Target

Problem = TypeVar("Problem")


@dataclass(frozen=True)
class Config(Generic[Problem]):
    """Subclass it as a frozen dataclass, with one field for each knob. Properties hold what follows from the knobs.

    A rule's `knobs` returns `space(...)`, and its `lower` starts with `of(...)`. Stores keep the knobs by name, so
    renaming a field orphans the records that have it.
    """

    problem: Problem
    """What the rule's `match` returned."""
    target: Target

    def check(self) -> bool | Declined:
        """Return True if this setting can work, or else the reason why it cannot."""
        return True

    def cost(self) -> float:
        """Estimate the kernel's time, in any positive unit. Only the order of the estimates has to be about right."""
        return 1.0

    @classmethod
    def of(cls, problem: Problem, target: Target, knobs: Knobs) -> Self:
        return cls(problem, target, **knobs)

    @classmethod
    def space(
        cls,
        problem: Problem,
        target: Target,
        keep: Callable[[Self], bool | Declined] = lambda _: True,
        /,
        **values: Sequence[Any],
    ) -> KnobSpace:
        """The knob space with the given values for each field.

        `keep` can turn away settings that pass `check`, such as those that another on offer is sure to beat.
        """
        names = [knob.name for knob in fields(cls)[len(fields(Config)) :]]
        if values.keys() != set(names):
            raise TypeError(f"{cls.__name__} has the knobs {names}, but values were given for {list(values)}")
        return KnobSpace(
            {name: values[name] for name in names},
            constraint=lambda knobs: (config := cls.of(problem, target, knobs)).check() and keep(config),
            prior=lambda knobs: cls.of(problem, target, knobs).cost(),
        )
