"""MetaSchedule's block annotation `schedule_rule`, which names the only rule that may schedule its block.

The name is that of a rule in the space, or of a function that is registered with TVM as
`s_tir.meta_schedule.KEY.NAME`, for one of the target's keys. `None` leaves the block to the default schedule.
"""

import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import tvm
from tvm.s_tir import SBlock, Schedule
from tvm.tirx import PrimFunc

from tunespace.api import EVERY_FAMILY, Block, Context, Declined, KernelRule, ScheduleRule, Target
from tunespace.errors import TunespaceError, located
from tunespace.kit import ir, top_blocks
from tunespace.space.family import Family
from tunespace.space.given import ANNOTATED, HAND_WRITTEN, Change
from tunespace.space.sketches import MAX_SKETCHES, new_schedule

SCHEDULE_RULE = "schedule_rule"
_NO_RULE, _REGISTERED = "None", "registered-functions"


@dataclass(frozen=True)
class _Registered(ScheduleRule):
    """Starts a sketch with what the registered functions did. They ran in the process that has them."""

    changes: tuple[Change, ...] = ()

    anchor = False
    whole_function = True

    def apply(self, sch: Schedule, block: Block, context: Context) -> Sequence[Schedule] | Declined:
        sketches = [sch.copy() for _ in self.changes]
        for change, sketch in zip(self.changes, sketches, strict=True):
            change(sketch)
        return sketches


class _RegisteredAlone(_Registered):
    anchor = True


def schedule_rule_of(block: SBlock) -> str:
    """The name in a block's annotation. TVM's pooling operators carry names that it never had rules for."""
    name = str(block.annotations.get(SCHEDULE_RULE, ""))
    return "" if re.fullmatch(r"meta_schedule\.(adaptive_)?pool_(max|avg)", name) else name


def honouring_annotations(
    families: Sequence[Family], func: PrimFunc, as_change: Callable[[Schedule], Change]
) -> list[Family]:
    """The families as they apply to `func`. `as_change` turns a schedule into a function that repeats it."""
    blocks = {block.name_hint: name for block in ir.blocks_of(func)[1:] if (name := schedule_rule_of(block))}
    if not blocks or not families:
        return list(families)
    target, rules = families[0].context.target, {rule.name for family in families for rule in family.rules}
    reserved, functions = dict[str, str](), dict[str, Callable[..., Sequence[Schedule]]]()
    for block, name in blocks.items():
        if name in rules:
            reserved[block] = name
        elif name == _NO_RULE:
            reserved[block] = _REGISTERED
        elif (function := _registered_function(name, target)) is not None:
            reserved[block], functions[block] = _REGISTERED, function
        else:
            warnings.warn(
                f'block {block} asks for the schedule_rule "{name}", which is neither a rule in the space nor '
                f"registered as s_tir.meta_schedule.{target.tvm.keys[0]}.{name}; it is scheduled like any other",
                stacklevel=1,
            )
    if _REGISTERED in reserved.values():
        changes = tuple(map(as_change, _sketches(func, functions)))
        alone = _starting_with(_RegisteredAlone(_REGISTERED, changes), _shared_part(families))
        families = [*(_starting_with(_Registered(_REGISTERED, changes), family) for family in families), alone]
    return [
        family
        if family.name == HAND_WRITTEN
        else replace(family, reserved=reserved, refusal=_refusal(family, reserved))
        for family in families
    ]


def _registered_function(name: str, target: Target) -> Callable[..., Sequence[Schedule]] | None:
    found = (tvm.get_global_func(f"s_tir.meta_schedule.{key}.{name}", allow_missing=True) for key in target.tvm.keys)
    return next((function for function in found if function is not None), None)


def _sketches(func: PrimFunc, functions: dict[str, Callable[..., Sequence[Schedule]]]) -> list[Schedule]:
    """Call each block's function, consumers first."""
    start = new_schedule(func)
    sketches = [start]
    for rv, name in reversed([(rv, start.get(rv).name_hint) for rv in top_blocks(start)]):
        try:
            if name in functions:
                sketches = [made for sch in sketches for made in functions[name](sch.copy(), rv)][:MAX_SKETCHES]
            if not sketches or not all(isinstance(sketch, Schedule) for sketch in sketches):
                raise TypeError("it has to return a list of at least one schedule")
        except Exception as error:
            raise TunespaceError(f"the schedule_rule of block {name} failed: {located(error)}") from error
    return sketches


def _starting_with(rule: ScheduleRule, family: Family) -> Family:
    if family.name == HAND_WRITTEN or any(isinstance(each, KernelRule) for each in family.rules):
        return family
    return replace(family, rules=(rule, *family.rules), owners={**family.owners, rule.name: "local"})


def _shared_part(families: Sequence[Family]) -> Family:
    """A family of the components that join every other, which still lacks its anchor."""
    model = max(families, key=lambda family: len(family.postprocs))
    parts = (
        tuple(member for member in members if member.applies_to == EVERY_FAMILY)
        for members in (model.rules, model.postprocs, model.mutators)
    )
    return Family(ANNOTATED, "local", *parts, replace(model.context, intrin_groups=()), model.owners)  # type: ignore[arg-type, call-arg]


def _refusal(family: Family, reserved: dict[str, str]) -> str:
    lacking = ((block, rule) for block, rule in reserved.items() if rule not in family.owners)
    return next((f"the annotation {SCHEDULE_RULE} reserves block {block} for {rule}" for block, rule in lacking), "")
