"""Families whose schedules no installed rule made: a user's own, and those imported from MetaSchedule."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tvm.s_tir import Schedule, Trace

from tunespace.api import Block, Context, Declined, ScheduleRule
from tunespace.errors import TunespaceError
from tunespace.families import recipes
from tunespace.families.family import Family

HAND_WRITTEN = "hand-written"
IMPORTED = "imported"

ScheduleLike: TypeAlias = Callable[[Schedule], Schedule | None] | Schedule | Trace


@dataclass(frozen=True)
class _Given(ScheduleRule):
    change: Callable[[Schedule], Schedule | None] | None = None

    whole_function = True

    def apply(self, sch: Schedule, block: Block, context: Context) -> Sequence[Schedule] | Declined:
        if self.change is None:
            return Declined("it only replays stored traces")
        return [sch if (changed := self.change(sch)) is None else changed]


def given_family(name: str, context: Context, schedule: ScheduleLike | None = None) -> Family:
    """No shared rule or postprocessor joins it: the schedule is taken as it is."""
    if isinstance(schedule, Schedule | Trace):
        instructions = recipes.instructions_of(schedule.trace if isinstance(schedule, Schedule) else schedule)
        return given_family(name, context, lambda sch: recipes.apply(instructions, sch))
    if schedule is not None and not callable(schedule):
        raise TunespaceError(
            f"a hand-written schedule is a function that takes a Schedule, a Schedule or a Trace, not a "
            f"{type(schedule).__name__}"
        )
    return Family(name, "local", (_Given(name, schedule),), (), (), context, {name: "local"})
