"""Runs the real search against recorded timings, with no compiler, no device and no waiting.

`timings.json` holds the time of every candidate of two rules on three products, measured on one x86 core. The kernel
rule's settings and priors are an even sample of `cpu-gemm`'s, so that changing that rule does not change these tests.
`python -m tests.support.replay` measures them again.
"""

import json
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cache
from math import ceil
from pathlib import Path

import tunespace as ts
from tunespace.api import Binary, KernelRule, KnobSpace, ScheduleRule
from tunespace.kit import choose, ir
from tunespace.measure.devices import Devices
from tunespace.measure.open_site import Remote, open_site
from tunespace.measure.reference import build_reference
from tunespace.measure.site import Site
from tunespace.search import jobs
from tunespace.search.budget import Budget
from tunespace.search.kinds import assign
from tunespace.search.loop import Search
from tunespace.search.options import SearchOptions
from tunespace.space.outcomes import Failure
from tunespace.store.store import Store
from tunespace.workloads.sources import load_workload

TIMINGS = Path(__file__).with_name("timings.json")
TARGET = "llvm -mtriple=x86_64-linux-gnu -mcpu=x86-64-v3 -num-cores 1"
LARGE, MEDIUM, SMALL = SPECS = ("matmul:256x384x512:f32", "matmul:96x256x256:f32", "matmul:16x64x64:f32")
_MOST_CANDIDATES = 150
BUILD_SECONDS = 1.0
"""How far the clock moves for each candidate that is built."""


@cache
def recorded():
    """By spec: `knobs` has rows of a setting, a prior and a time, and `tiles` has times by sampled decisions."""
    return json.loads(TIMINGS.read_text())


def spec_of(func):
    (m, k), (_, n) = map(ir.shape_of, func.params[:2])
    return f"matmul:{m}x{n}x{k}:f32"


@dataclass(frozen=True)
class RecordedKnobs(KernelRule):
    name: str = "knobs"

    def match(self, func, context):
        return recorded()[spec_of(func)]["knobs"]

    def knobs(self, rows, context):
        priors = {frozenset(knobs.items()): prior for knobs, prior, _ in rows}
        values = {name: sorted({knobs[name] for knobs, _, _ in rows}) for name in rows[0][0]}
        return KnobSpace(
            values, lambda knobs: frozenset(knobs.items()) in priors, lambda knobs: priors[frozenset(knobs.items())]
        )


@dataclass(frozen=True)
class Tiles(ScheduleRule):
    """A register tile whose first guess is poor, so that there is something to find."""

    name: str = "tiles"

    def apply(self, sch, block, context):
        sizes = [
            choose(sch, options, options[0]) for options in ((1, 2, 4, 8, 16), (2, 4, 8, 16, 32, 64), (1, 2, 4, 8))
        ]
        (i, row), (j, column), (k, step) = (
            sch.split(loop, [None, size]) for loop, size in zip(block.loops, sizes, strict=True)
        )
        sch.reorder(i, j, k, step, row, column)
        sch.unroll(step)
        sch.unroll(row)
        sch.vectorize(column)
        return [sch]


def _decisions(trace):
    return " ".join(str(decision) for _, decision in trace[1])


def seconds_of(spec, recipe):
    recipe = json.loads(recipe)
    if "trace" in recipe:
        return recorded()[spec]["tiles"][_decisions(recipe["trace"])]
    return next(seconds for knobs, _, seconds in recorded()[spec]["knobs"] if knobs == recipe["knobs"])


def all_seconds(spec, rule):
    """The times of all the rule's candidates, the fastest first."""
    rows = recorded()[spec][rule]
    return sorted(rows.values() if rule == "tiles" else (seconds for _, _, seconds in rows))


class Replay:
    """Stands in for the builders, for one device and for the clock. A "binary" holds the recipe that it is for."""

    size, is_remote = 2, False

    def __init__(self, is_wrong=lambda recipe: False):
        self.now, self.builds, self._is_wrong = 0.0, 0, is_wrong

    def submit(self, timeout, job, *arguments):
        future = Future()
        if job is jobs.build:
            self.now, self.builds = self.now + BUILD_SECONDS, self.builds + 1
            future.set_result(Binary(arguments[1], None, arguments[1]))
        else:
            future.set_result(None if job is build_reference else job(*arguments))
        return future

    def drain(self, timeout=None):
        """Every job is done by the time that `submit` returns."""

    abandon = drain

    def holds(self, workload):
        return True

    def load(self, workload, reference):
        self._spec = spec_of(workload.func)

    def measure(self, binary, component, to_beat, leader):
        is_wrong = self._is_wrong(binary.source)
        return Failure("wrong", "it differs", component) if is_wrong else seconds_of(self._spec, binary.source)

    def compare(self, binaries):
        return [seconds_of(self._spec, binary.source) for binary in binaries]


def replay(db, weights, rules=("knobs", "tiles"), seed=0, stand_in=None, **options):
    """Search for the specs that `weights` has, and return their tasks."""
    space, stand_in = ts.resolve(TARGET, only=rules, components=[RecordedKnobs(), Tiles()]), stand_in or Replay()
    budget = Budget(SearchOptions(**options), 0.0, lambda: stand_in.now)
    with Store(db, writable=True) as store:
        search = Search(
            space, Site("replay", stand_in, Devices([stand_in]), True), store, budget, seed, lambda *_: None
        )
        for spec, weight in weights.items():
            search.open(load_workload(spec), weight)
        search.run()
    return budget.tasks


def _record(spec):
    space, workload = ts.resolve(TARGET, only=["cpu-gemm", "tiles"], components=[Tiles()]), load_workload(spec)
    reference, found = build_reference(workload, space.backend, space.target), {"knobs": [], "tiles": {}}
    with open_site(space, Remote(), 1, 60.0) as site:
        for family in space.families:
            assignment = assign(family, workload, space.backend)
            for index in range(0, size := assignment.bound.size, ceil(size / _MOST_CANDIDATES)):
                binary = jobs.build(assignment, recipe := assignment.bound.draw(0, index).recipe)
                timing = site.devices.submit(
                    workload, reference, lambda runner, binary=binary: runner.measure(binary, "")
                )
                seconds = float(f"{timing.result():.3g}")
                if family.anchor.name == "tiles":
                    found["tiles"][_decisions(json.loads(recipe)["trace"])] = seconds
                else:
                    prior, knobs = assignment.bound.table.ranked[index]
                    found["knobs"].append([knobs, round(prior), seconds])
    return found


if __name__ == "__main__":
    TIMINGS.write_text(json.dumps({spec: _record(spec) for spec in SPECS}, separators=(",", ":")) + "\n")
