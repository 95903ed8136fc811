"""One island of MetaSchedule's evolutionary search. Islands run side by side, one in each builder."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import tvm
from tvm.s_tir import meta_schedule as ms

from tunespace.api.stock import tune_context
from tunespace.families import Candidate, TraceFamily, recipes
from tunespace.families.meta_schedule import space_generator
from tunespace.families.sketches import new_schedule
from tunespace.search.cost_model import Features, ScheduleModel
from tunespace.search.options import SearchOptions


@dataclass(frozen=True)
class Island:
    seed: int
    population: int
    least_unmeasured: int
    parents: Sequence[tuple[str, float]]
    """Recipes of good measured schedules, with their times."""
    features: Sequence[Features]
    seconds: Sequence[float]
    """With `features`, what the cost model learns from."""


def evolve(family: TraceFamily, island: Island, options: SearchOptions) -> list[tuple[float, Candidate]]:
    """The schedules that the cost model likes best, each with its cost, which is less for a faster one."""
    target = family.family.context.target
    strategy = ms.search_strategy.EvolutionarySearch(
        population_size=island.population,
        # At least one fresh sample: without room for it, TVM's search gives up.
        init_measured_ratio=min(len(island.parents) + 0.5, island.population - 1) / island.population,
        init_min_unmeasured=island.least_unmeasured,
        genetic_num_iters=options.genetic_iterations,
        genetic_mutate_prob=options.mutation_probability,
        genetic_max_fail_count=options.max_failures,
        eps_greedy=0.0,  # applied to the whole batch instead: an island's share would round to none
    )
    mod = tvm.IRModule({"main": family.func})
    context = tune_context(target, mod, space_generator([family.family], island.seed), strategy, island.seed)
    database = ms.database.MemoryDatabase()  # its own, or other families' sketches would come back through it
    workload = database.commit_workload(mod)
    for recipe, seconds in island.parents:
        with suppress(Exception):  # it may be from an earlier plugin, or a function with other names
            trace = recipes.apply(json.loads(recipe)["trace"], new_schedule(family.func), family.groups).trace
            database.commit_tuning_record(ms.database.TuningRecord(trace, workload, [seconds], target.tvm, []))
    model = ScheduleModel(island.features, island.seconds, target)
    context.pre_tuning(island.population, island.population, family.sketches, database, model)
    schedules = [x.sch for x in context.generate_measure_candidates() or ()]
    scores = model.score(schedules).tolist() if schedules else []
    return [
        (-float(s), family.candidate(recipes.encode(x.trace, family.func)))
        for s, x in zip(scores, schedules, strict=True)
    ]
