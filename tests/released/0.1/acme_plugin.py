"""A plugin as written against release 0.1. Later releases must run it as it is."""

from dataclasses import dataclass

import tvm

from tunespace import api

TUNESPACE_API = 1


@dataclass(frozen=True)
class Strips(api.ScheduleRule):
    name: str = "strips"
    widths: tuple[int, ...] = (4, 8)

    def serves(self, target):
        return target.is_cpu or api.Declined("needs a CPU")

    def apply(self, sch, block, context):
        if not block.is_elementwise:
            return api.Declined("is not elementwise")
        sch.vectorize(sch.split(block.loops[-1], [None, api.choose(sch, self.widths)])[1])
        return [sch]


@dataclass(frozen=True)
class Unrolled(api.KernelRule):
    name: str = "unrolled"

    family_suffix = "unrolled"

    def match(self, func, context):
        return func

    def knobs(self, match, context):
        return api.KnobSpace({"steps": (2, 4)}, lambda x: True, lambda x: x["steps"])

    def lower(self, match, knobs, context):
        sch = tvm.s_tir.Schedule(match)
        sch.unroll(sch.split(sch.get_loops(api.top_blocks(sch)[0])[-1], [None, knobs["steps"]])[1])
        return api.Lowered(sch.mod)


@api.hookimpl
def tunespace_rules():
    return [Strips(), Unrolled()]
