"""Which task gets the next batch, and how large it is."""

from collections.abc import Sequence
from math import inf

from tunespace.search.options import SearchOptions
from tunespace.search.task import Task


def next_turn(tasks: Sequence[Task], options: SearchOptions, jobs: int) -> tuple[Task, int] | None:
    """Every task gets a valid schedule before any gets a second batch; then the budget follows the gain."""
    most = options.trials_per_task or inf
    left = (options.trials or inf) - sum(x.trials for x in tasks)
    waiting = [x for x in tasks if x.trials < most and not x.is_spent]
    if options.trials is None:
        waiting = [x for x in waiting if x.trials_since_gain < options.patience]
    if left <= 0 or not waiting:
        return None
    size: float = options.batch(jobs)
    if lacking := [x for x in waiting if x.best == inf]:
        task = min(lacking, key=lambda x: (x.trials, -x.weight * x.workload.operations))
        if any(x.pending and x.sampler.survey.build_cost is None for x in task.proposers):
            return None  # its first results are on their way
        # A short first batch: the families' own guesses show which of them deserve the rest.
        active = sum(not x.is_spent for x in task.proposers)
        size = min(size, max(2 * active, jobs) if len(tasks) == 1 else active, max(1, left / len(lacking)))
    else:
        task = max(waiting, key=lambda x: x.expected_gain)
        if len(tasks) > 1 and options.trials_per_iteration is None:
            size = min(size, max(4, jobs, len(task.records)))  # an early batch may change which task matters most
    return task, int(min(size, left, most - task.trials))
