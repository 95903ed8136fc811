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
_STOPWATCH_OVERHEAD = 3  # a real device's stopwatch takes at most this many times what it measures
_SEQUENCE_SECONDS = 5e-4  # long enough that starting a sequence costs little beside it


def buffer_sets(nbytes: int, backend: Backend, target: Target) -> int:
    """How many copies of a kernel's buffers to rotate through, for none to be cached when its turn comes."""
    cache = backend.cache_bytes(target)
    return 1 if nbytes >= 2 * cache else min(_MAX_BUFFER_SETS, ceil(2 * cache / nbytes))


def _wall_seconds(call: Call, backend: Backend, target: Target) -> float:
    """How long the host waits for one call. It decides how often to repeat the call, and is never recorded."""
    device, start = backend.device(target), time.perf_counter()
    call()
    device.sync()
    return time.perf_counter() - start


class Timer:
    """Times `calls`, which are one kernel on each of several sets of buffers."""

    def __init__(self, calls: Sequence[Call], backend: Backend, target: Target) -> None:
        for _ in range(2):  # the first call also loads code and faults pages in
            self._pace = _wall_seconds(calls[0], backend, target)
        slow = self._pace > SLOW_SECONDS
        rounds = ceil(_SEQUENCE_SECONDS / (self._pace * len(calls)))
        sequence = list(calls[:1] if slow else calls) * rounds
        self._length = len(sequence)
        self._stopwatch: Stopwatch = backend.stopwatch(sequence, target)

    def sample(self, seconds: float) -> float:
        """The time of one call, averaged over about `seconds`."""
        repeats, start = max(1, round(seconds / (self._pace * self._length))), time.perf_counter()
        measured = self._stopwatch(repeats)
        waited = (time.perf_counter() - start) / (repeats * self._length)
        self._pace = max(measured, waited / _STOPWATCH_OVERHEAD)  # a simulator takes far longer than it reports
        return measured


def interleaved(timers: Sequence[Callable[[], float]], rounds: int) -> list[float]:
    """The median time of each timer. They take turns, so that a drifting clock affects them all alike."""
    samples: list[list[float]] = [[] for _ in timers]
    for turn in range(rounds):
        for index in range(len(timers)):
            index = (index + turn) % len(timers)
            samples[index].append(timers[index]())
    return [median(times) for times in samples]
