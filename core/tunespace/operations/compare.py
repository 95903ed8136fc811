"""Two spaces against each other, over a list of workloads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import geometric_mean

from tunespace.errors import TunespaceError
from tunespace.graph.tasks import ModelTask
from tunespace.measure.loading import cycles_on
from tunespace.measure.open_site import Remote, open_site
from tunespace.measure.reference import build_reference
from tunespace.measure.runner import Runner
from tunespace.operations.best import Lookup
from tunespace.operations.list_tasks import Plan
from tunespace.operations.tune import tune_tasks
from tunespace.runtime.result import Result, binary_of
from tunespace.search.options import SearchOptions
from tunespace.space.space import Space
from tunespace.workloads.workload import Workload


@dataclass(frozen=True)
class Side:
    """One space's winner for one workload."""

    seconds: float | None = None
    cycles: int | None = None
    family: str = ""
    candidate: str = ""
    reason: str = ""
    """Why the space has no winner."""


@dataclass(frozen=True)
class Comparison:
    workload: str
    base: Side
    new: Side

    @property
    def ratio(self) -> float | None:
        """The new space's time over the base's, so that more than 1 is slower. None unless both have a winner."""
        return self.new.seconds / self.base.seconds if self.new.seconds and self.base.seconds else None

    def is_worse(self, threshold: float) -> bool:
        """Whether the new space is slower by more than the threshold, or has no kernel at all."""
        return self.new.seconds is None or (self.ratio or 0) > threshold


def mean_ratio(comparisons: Sequence[Comparison]) -> float | None:
    return geometric_mean(ratios) if (ratios := [each.ratio for each in comparisons if each.ratio]) else None


def compare(
    workloads: Sequence[Workload],
    spaces: tuple[Space, Space],
    options: tuple[SearchOptions, SearchOptions],
    db: Path,
    seed: int = 0,
    jobs: int | None = None,
    observer: Callable[[Comparison], None] = lambda _: None,
) -> list[Comparison]:
    """Tune each workload in the base space and in the new one, and time the two winners in turns.

    Each space counts only its own records. With no trials, the winners are the store's.
    """
    base, new = (replace(space, is_locked=True) for space in spaces)
    if base.target.key != new.target.key:
        raise TunespaceError(f"the spaces are for {base.target.name} and {new.target.name}; compare them on one target")
    comparisons = []
    for workload in workloads:
        winners = [_winner(workload, *each, db, seed, jobs) for each in zip((base, new), options, strict=True)]
        times = iter(_in_turns(workload, [each for each in winners if isinstance(each, Result)], new, options[1]))
        sides = [Side(reason=each) if isinstance(each, str) else _side(each, next(times), new) for each in winners]
        comparisons.append(Comparison(workload.name, *sides))
        observer(comparisons[-1])
    return comparisons


def _side(winner: Result, seconds: float, space: Space) -> Side:
    return Side(seconds, cycles_on(space, seconds), winner.family, winner.candidate)


def _winner(
    workload: Workload, space: Space, options: SearchOptions, db: Path, seed: int, jobs: int | None
) -> Result | str:
    """A space's best kernel, or why it has none."""
    if options.trials == 0:
        if (stored := Lookup.of(space, db, None, None).results([workload]).get(workload.fingerprint)) is None:
            raise TunespaceError(f"{db} has no record of {workload.name} from space {space.hash[:12]}; give --trials")
        return stored
    run = tune_tasks(Plan([ModelTask(workload, 1.0, [workload.name])], []), space, options, seed, db, jobs)
    if run.interrupted:
        raise KeyboardInterrupt
    return run.tasks[0].best or "; ".join(run.tasks[0].reasons)


def _in_turns(workload: Workload, winners: Sequence[Result], space: Space, options: SearchOptions) -> Sequence[float]:
    if not winners:
        return []
    binaries = list(map(binary_of, winners))
    distinct = {binary.digest: binary for binary in binaries}  # the same code must not differ from itself by noise
    with open_site(space, Remote(), 1, options.run_timeout, options.run_memory) as site:
        reference = build_reference(workload, space.backend, space.target)
        times = site.devices.submit(
            workload, reference, partial(Runner.compare, binaries=[*distinct.values()])
        ).result()
    if times is None:
        raise TunespaceError(f"a winner for {workload.name} crashed or hung as it was timed; see `tunespace candidate`")
    return [times[list(distinct).index(binary.digest)] for binary in binaries]
