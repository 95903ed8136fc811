"""Compile a sample of a space's candidates to machine code, without a device."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, islice
from operator import attrgetter

from tunespace.errors import TunespaceError
from tunespace.measure.pool import Pool
from tunespace.measure.site import require_compiler, worker_count
from tunespace.search import jobs as builder
from tunespace.search.bound_family import Candidate
from tunespace.search.builds import Builds
from tunespace.search.kinds import samplers_for
from tunespace.search.options import SearchOptions
from tunespace.search.sampler import Sampler, faults_of, reasons_of
from tunespace.space.outcomes import Failure
from tunespace.space.space import Space
from tunespace.workloads.workload import Workload


@dataclass(frozen=True)
class Checked:
    id: str
    family: str
    built: bool
    reason: str | None


@dataclass(frozen=True)
class CheckReport:
    candidates: list[Checked]
    faults: list[str]
    """A message for each rule that raised, or returned nonsense."""
    reasons: list[str]
    """Why samples were rejected, and why families offered nothing."""

    @property
    def passed(self) -> bool:
        return bool(self.candidates) and all(candidate.built for candidate in self.candidates) and not self.faults


def check(
    workload: Workload,
    space: Space,
    *,
    samples: int = 16,
    seed: int = 0,
    jobs: int | None = None,
    observer: Callable[[Checked], None] = lambda _: None,
) -> CheckReport:
    if samples < 1:
        raise TunespaceError(f"samples must be at least 1, not {samples}")
    require_compiler(space)
    with Pool(worker_count(jobs)) as pool:
        samplers = samplers_for(space.families, workload, space.backend, pool, seed)
        for sampler in samplers:
            sampler.request(samples // len(samplers))
        builds = Builds(pool, SearchOptions().build_timeout)
        building = [
            (sampler, candidate, builds.submit(sampler.assignment, candidate.recipe, sampler.survey.build_cost))
            for sampler, candidate in islice(in_turns(samplers), samples)
        ]
        checked = []
        for sampler, candidate, future in building:
            built = builder.built(future, sampler.family.anchor.name)
            reason = built.reason if isinstance(built, Failure) else None
            checked.append(Checked(candidate.id, candidate.family, reason is None, reason))
            observer(checked[-1])
        return CheckReport(checked, faults_of(samplers), reasons_of(samplers))


def in_turns(samplers: Sequence[Sampler]) -> Iterator[tuple[Sampler, Candidate]]:
    """One candidate from each plugin in turn, and within a plugin from each family in turn."""
    plugin_of = attrgetter("family.plugin")
    by_plugin = groupby(sorted(samplers, key=plugin_of), plugin_of)
    plugins = deque(deque(families) for _, families in by_plugin)
    while plugins:
        sampler = plugins[0].popleft()
        if drawn := sampler.take(1):
            yield sampler, drawn[0]
            plugins[0].append(sampler)
            plugins.rotate(-1)
        elif not plugins[0]:
            plugins.popleft()
