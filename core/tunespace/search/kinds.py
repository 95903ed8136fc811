"""The kinds of family. This is the only place that tells them apart."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tvm.tirx import PrimFunc

from tunespace.api import Backend, IntrinGroup, KernelRule
from tunespace.measure.pool import Pool
from tunespace.search.assignment import Assignment
from tunespace.search.bound_family import BoundFamily
from tunespace.search.decision_strategy import DecisionStrategy
from tunespace.search.evolution import EvolutionStrategy
from tunespace.search.knob_family import KnobFamily
from tunespace.search.knob_strategy import KnobStrategy
from tunespace.search.sampler import Sampler
from tunespace.search.strategy import Strategy
from tunespace.search.trace_family import TraceFamily
from tunespace.space.annotations import honouring_annotations
from tunespace.space.family import Family
from tunespace.store import recipes
from tunespace.workloads.workload import Workload


@dataclass(frozen=True)
class Kind:
    bound: type[BoundFamily]
    strategy: type[Strategy]


def kind_of(family: Family) -> Kind:
    if isinstance(family.anchor, KernelRule):
        return Kind(KnobFamily, KnobStrategy)
    drives_a_chip = any(type(group).capacities is not IntrinGroup.capacities for group in family.context.intrin_groups)
    return Kind(TraceFamily, DecisionStrategy if drives_a_chip else EvolutionStrategy)


def serves_ranges(family: Family) -> bool:
    """Whether a family can lower its candidates for sizes that are known only at run time."""
    return isinstance(family.anchor, KernelRule) and family.anchor.serves_ranges


def bind_family(family: Family, func: PrimFunc) -> BoundFamily:
    return kind_of(family).bound(family, func)


def assign(family: Family, workload: Workload, backend: Backend) -> Assignment[Any]:
    return Assignment(bind_family(family, workload.func), workload, backend)


def families_for(families: Sequence[Family], workload: Workload) -> list[Family]:
    """A space's families as they apply to one workload. Call it in the user's process, not in a worker."""
    return honouring_annotations(families, workload.func, recipes.as_change)


def idle_samplers(
    families: Sequence[Family], workload: Workload, backend: Backend, pool: Pool, seed: int
) -> list[Sampler]:
    """A sampler for each family. None has given the builders any work yet."""
    return [Sampler(each, assign(each, workload, backend), pool, seed) for each in families_for(families, workload)]


def samplers_for(
    families: Sequence[Family], workload: Workload, backend: Backend, pool: Pool, seed: int
) -> list[Sampler]:
    """A sampler for each family. Their surveys run side by side."""
    samplers = idle_samplers(families, workload, backend, pool, seed)
    for sampler in samplers:
        sampler.begin_survey()
    return samplers
