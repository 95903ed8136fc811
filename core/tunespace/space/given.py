"""Families whose schedules no installed rule made: a user's own, and those imported from MetaSchedule."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tvm.s_tir import Schedule, Trace

from tunespace.api import Block, Context, Declined, ScheduleRule
from tunespace.space.family import Family

HAND_WRITTEN = "hand-written"
IMPORTED = "imported"
ANNOTATED = "annotated"

Change: TypeAlias = Callable[[Schedule], Schedule | None]
ScheduleLike: TypeAlias = Change | Schedule | Trace


@dataclass(frozen=True)
class _Given(ScheduleRule):
    change: Change | None = None

    whole_function = True

    def apply(self, sch: Schedule, block: Block, context: Context) -> Sequence[Schedule] | Declined:
        if self.change is None:
            return Declined("it only replays stored traces")
        return [sch if (changed := self.change(sch)) is None else changed]


def given_family(name: str, context: Context, change: Change | None = None) -> Family:
    """A family of the one schedule that `change` makes. No shared rule or postprocessor joins it."""
    return Family(name, "local", (_Given(name, change),), (), (), context, {name: "local"})
