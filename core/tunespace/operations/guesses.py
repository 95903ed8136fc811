"""The kernel that a task gets if it has no record."""

from collections.abc import Sequence

from tunespace.measure.site import builder_pool
from tunespace.measure.worker import WorkerError
from tunespace.operations.best import Lookup, guessed_result
from tunespace.runtime.result import Result
from tunespace.search.guessing import best_guess, find_seeds
from tunespace.search.kinds import assign, families_for
from tunespace.search.sampler import RULE_TIMEOUT
from tunespace.workloads.workload import Workload


def guess_kernels(
    workloads: Sequence[Workload], lookup: Lookup, seed: int, jobs: int | None, in_process: bool = False
) -> dict[Workload, Result | str]:
    """Each workload's best guess, or why it has none. A guess is checked when it is first used, and is not stored.

    It follows the workload's winner on a compatible target, if a store has one.
    """
    if not (space := lookup.whole_space).families:
        return dict.fromkeys(workloads, f"no installed plugin has rules for {space.target.name}")
    guesses: dict[Workload, Result | str] = {}
    with builder_pool(jobs, in_process) as pool:
        asked = {}
        for workload in workloads:
            families = families_for(space.families, workload)
            seeds = find_seeds(lookup.stores(), workload, space.target, families)
            seeds = [each for each in seeds if each.target_distance and not each.size_distance]
            arguments = [assign(family, workload, space.backend) for family in families], seed, seeds
            asked[workload] = families, pool.submit(RULE_TIMEOUT, best_guess, *arguments)
        for workload, (families, future) in asked.items():
            try:
                guess = future.result()
                no_candidate = "no family has a candidate; `tunespace explain` says why"
                guesses[workload] = no_candidate if guess is None else guessed_result(space, families, workload, guess)
            except WorkerError as error:
                guesses[workload] = f"guessing failed: {error.reason}"
    return guesses
