"""How long a kernel takes."""

import time
from collections.abc import Callable, Sequence
from math import ceil
from statistics import median

from tunespace.api import Backend, Stopwatch, Target

Call = Callable[[], object]

_MAX_BUFFER_SETS = 64
_SEQUENCE_SECONDS = 5e-4  # long enough that starting a sequence costs little beside it


def buffer_sets(nbytes: int, backend: Backend, target: Target) -> int:
    """How many copies of a kernel's buffers to rotate through, for none to be cached when its turn comes."""
    cache = backend.cache_bytes(target)
    return 1 if nbytes >= 2 * cache else min(_MAX_BUFFER_SETS, ceil(2 * cache / nbytes))


class Timer:
    """Times `calls`, which are one kernel on each of several sets of buffers."""

    def __init__(self, calls: Sequence[Call], backend: Backend, target: Target) -> None:
        device = backend.device(target)
        for _ in range(2):  # the first call also loads code and faults pages in
            start = time.perf_counter()
            calls[0]()
            device.sync()
            self._estimate = time.perf_counter() - start
        slow = self._estimate > 20 * _SEQUENCE_SECONDS  # then a warm cache hardly matters
        rounds = ceil(_SEQUENCE_SECONDS / (self._estimate * len(calls)))
        sequence = list(calls[:1] if slow else calls) * rounds
        self._length = len(sequence)
        self._stopwatch: Stopwatch = backend.stopwatch(sequence, target)

    def sample(self, seconds: float) -> float:
        """The time of one call, averaged over about `seconds`."""
        self._estimate = self._stopwatch(max(1, round(seconds / (self._estimate * self._length))))
        return self._estimate


def interleaved(timers: Sequence[Timer], seconds: float, rounds: int) -> list[float]:
    """Medians from taking turns, so that drifting clocks and neighbours touch every contender alike."""
    samples: list[list[float]] = [[] for _ in timers]
    for turn in range(rounds):
        for index in range(len(timers)):
            index = (index + turn) % len(timers)
            samples[index].append(timers[index].sample(seconds))
    return [median(x) for x in samples]
