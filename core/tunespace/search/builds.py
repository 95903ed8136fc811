"""Submits candidates to the builders. Those that are slow to compile get only some of the builders."""

from concurrent.futures import FIRST_COMPLETED, Future, wait

from tunespace.api import Binary, BuildCost
from tunespace.machine import free_memory
from tunespace.measure.pool import Pool
from tunespace.search import jobs
from tunespace.search.assignment import Assignment
from tunespace.space.outcomes import Failure

_MEMORY_SHARE = 0.8
_PATIENCE = 10  # times what a rule expects its build to take


class Builds:
    def __init__(self, pool: Pool, timeout: float) -> None:
        self._pool, self._timeout = pool, timeout
        self._memory = _MEMORY_SHARE * free_memory()
        self._slow: list[Future[Binary | Failure]] = []

    @property
    def slow(self) -> list[Future[Binary | Failure]]:
        self._slow = [future for future in self._slow if not future.done()]
        return self._slow

    def room(self, cost: BuildCost, *, sharing: bool = False) -> int:
        """How many more builds of this cost may start. `sharing` says that quicker families want builders too."""
        builders = self._pool.size // 2 if sharing else self._pool.size
        most = min(builders, cost.at_once or builders, int(self._memory // max(1, cost.memory)))
        return max(0, max(1, most) - len(self.slow))

    def submit(self, assignment: Assignment, recipe: str, cost: BuildCost | None = None) -> Future[Binary | Failure]:
        """Start to build a candidate. A slow build first waits until there is room for it."""
        if cost is None:
            return self._pool.submit(self._timeout, jobs.build, assignment, recipe)
        while not self.room(cost):
            wait(self.slow, return_when=FIRST_COMPLETED)
        timeout = max(self._timeout, _PATIENCE * cost.seconds)
        self._slow.append(self._pool.submit(timeout, jobs.build, assignment, recipe))
        return self._slow[-1]
