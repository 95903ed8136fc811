"""How much of the trials and the time is left, which task gets the next batch, and how large that batch is."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from math import inf

from tunespace.search.options import SearchOptions
from tunespace.search.task import Task

_FINALS_SECONDS = 0.4  # about what timing one task's finalists takes
_LEAST_SEARCH_SHARE = 0.8  # of the time, however many tasks will need their finals
_LEAST_BATCH = 4


@dataclass
class Budget:
    options: SearchOptions
    started: float
    """When the run started, by `clock`. Loading the model counts towards the time."""
    clock: Callable[[], float] = time.monotonic
    tasks: list[Task] = field(default_factory=list)
    spent: dict[str, float] = field(default_factory=dict)
    """The run's seconds so far, by what it was waiting for."""

    @property
    def elapsed(self) -> float:
        return self.clock() - self.started

    def charge(self, activity: str) -> None:
        """Put the time since the last charge down to `activity`."""
        self.spent[activity] = self.spent.get(activity, 0.0) + self.elapsed - sum(self.spent.values())

    @property
    def seconds_left(self) -> float | None:
        """The time in which candidates may still be started, or None if there is no limit."""
        if (limit := self.options.time) is None:
            return None
        finals = _FINALS_SECONDS * (len(self.tasks) - 1)
        return max(0.0, max(limit - finals, _LEAST_SEARCH_SHARE * limit) - self.elapsed)

    @property
    def has_time(self) -> bool:
        return self.seconds_left != 0

    def next_turn(self, builders: int) -> tuple[Task, int] | None:
        """The task that gets the next batch, and the batch's size; None if no task should get one now.

        Every task gets a valid schedule before any gets a second batch. After that, batches follow the expected gain.
        """
        options, task_limit = self.options, self.options.trials_per_task or inf
        trials_left = (options.trials or inf) - sum(task.trials for task in self.tasks)
        waiting = [task for task in self.tasks if task.trials < task_limit and not task.is_spent]
        if options.trials is None:
            waiting = [task for task in waiting if task.trials_since_gain < options.patience]
        if trials_left <= 0 or not waiting:
            return None
        size: float = options.batch(builders)
        if lacking := [task for task in waiting if task.best == inf]:
            task = min(lacking, key=lambda task: (task.trials, -task.weight * task.workload.operations))
            if any(strategy.pending and strategy.sampler.survey.build_cost is None for strategy in task.strategies):
                return None  # its first results are on their way
            # The first batch is short: the families' own guesses show which of them deserve the rest.
            families = sum(not strategy.is_spent for strategy in task.strategies)
            guesses = max(2 * families, builders) if len(self.tasks) == 1 else families
            size = min(size, guesses, max(1, trials_left / len(lacking)))
        else:
            task = max(waiting, key=lambda task: task.expected_gain)
            if len(self.tasks) > 1 and options.trials_per_iteration is None:
                # Batches stay short at first, because each may change which task matters most.
                size = min(size, max(_LEAST_BATCH, builders, len(task.records)))
        return task, int(min(size, trials_left, task_limit - task.trials))
