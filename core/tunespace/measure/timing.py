"""How long a kernel takes."""

import time
from collections.abc import Callable, Sequence
from math import ceil
from statistics import median

from tunespace.api import Backend, Stopwatch, Target

Call = Callable[[], object]

SLOW_SECONDS = 0.01
"""For a kernel slower than this, a warm cache and the cost of a launch hardly matter."""

_MAX_BUFFER_SETS = 64
_SEQUENCE_SECONDS = 5e-4  # long enough that starting a sequence costs little beside it


def buffer_sets(nbytes: int, backend: Backend, target: Target) -> int:
    """How many copies of a kernel's buffers to rotate through, for none to be cached when its turn comes."""
    cache = backend.cache_bytes(target)
    return 1 if nbytes >= 2 * cache else min(_MAX_BUFFER_SETS, ceil(2 * cache / nbytes))


def once(call: Call, backend: Backend, target: Target) -> float:
    """The seconds of one call, by the host's clock."""
    device, start = backend.device(target), time.perf_counter()
    call()
    device.sync()
    return time.perf_counter() - start


class Timer:
    """Times `calls`, which are one kernel on each of several sets of buffers."""

    def __init__(self, calls: Sequence[Call], backend: Backend, target: Target) -> None:
        for _ in range(2):  # the first call also loads code and faults pages in
            self._estimate = once(calls[0], backend, target)
        slow = self._estimate > SLOW_SECONDS
        rounds = ceil(_SEQUENCE_SECONDS / (self._estimate * len(calls)))
        sequence = list(calls[:1] if slow else calls) * rounds
        self._length = len(sequence)
        self._stopwatch: Stopwatch = backend.stopwatch(sequence, target)

    def sample(self, seconds: float) -> float:
        """The time of one call, averaged over about `seconds`."""
        self._estimate = self._stopwatch(max(1, round(seconds / (self._estimate * self._length))))
        return self._estimate


def interleaved(timers: Sequence[Timer], seconds: float, rounds: int) -> list[float]:
    """The median time of each timer. They take turns, so that a drifting clock affects them all alike."""
    samples: list[list[float]] = [[] for _ in timers]
    for turn in range(rounds):
        for index in range(len(timers)):
            index = (index + turn) % len(timers)
            samples[index].append(timers[index].sample(seconds))
    return [median(times) for times in samples]
