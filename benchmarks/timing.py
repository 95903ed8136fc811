"""One method for every contender: the same buffers in rotation, and turns taken."""

import time
from math import ceil
from statistics import median

import torch

from tunespace.errors import summary

_SEQUENCE_SECONDS = 1e-3


class Contender:
    """`calls` are one computation on each set of buffers. On a GPU they are replayed from a CUDA graph."""

    def __init__(self, calls, on_gpu):
        self._graph, self._calls = None, calls
        for call in calls[:1] * 3:
            call()
        if on_gpu:
            self._capture(calls)
            self._estimate = self._replay(1)
            self._capture(calls * min(64, ceil(_SEQUENCE_SECONDS / (self._estimate * len(calls)))), len(calls))
        self._estimate = self._replay(1)

    def _capture(self, calls, sets=None):
        torch.cuda.synchronize()
        self._graph, self._calls = torch.cuda.CUDAGraph(), calls
        # A peer allocates its output. Holding the last few makes it rotate through as much memory as we do.
        outputs = [None] * (sets or len(calls))
        with torch.cuda.stream(torch.cuda.Stream()):
            self._graph.capture_begin(capture_error_mode="relaxed")
            for index, call in enumerate(calls):
                outputs[index % len(outputs)] = None
                outputs[index % len(outputs)] = call()
            self._graph.capture_end()

    def _replay(self, repeats):
        if self._graph is None:
            start = time.perf_counter()
            for call in self._calls * repeats:
                call()
            return (time.perf_counter() - start) / (repeats * len(self._calls))
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self._graph.replay()  # keeps the GPU busy while the timed replays are queued
        start.record()
        for _ in range(repeats):
            self._graph.replay()
        stop.record()
        stop.synchronize()
        return start.elapsed_time(stop) / 1e3 / (repeats * len(self._calls))

    def sample(self, seconds):
        if self._graph is None:
            time.sleep(0.3)  # the last contender's threads spin for a while before they sleep
            self._replay(1)
        return self._replay(max(1, round(seconds / (self._estimate * len(self._calls)))))


def checked(makers, error_of, tolerance, on_gpu, row):
    """The contenders that give the right values. A maker returns the calls to time, and a result to check."""
    contenders, row["errors"], row["unavailable"] = {}, {}, {}
    for name, make in makers.items():
        try:
            calls, result = make()
            row["errors"][name] = error = error_of(result)
            if not error <= tolerance:
                raise ValueError(f"wrong values: relative error {error:.1e}")
            contenders[name] = Contender(calls, on_gpu)
        except Exception as error:
            if name == "tunespace":
                raise
            row["unavailable"][name] = summary(error)
    return contenders


def copy_bandwidth():
    """Bytes read and written in a second, by the faster kind of copy, on far more than the GPU's cache holds."""
    source, result = (torch.rand(1 << 27, device="cuda") for _ in range(2))
    # In a graph, `copy_` goes to a copy engine, which does not fill the bus.
    copies = {"engine": lambda: result.copy_(source), "kernel": lambda: torch.neg(source, out=result)}
    return (
        2
        * source.nbytes
        / min(interleaved({k: Contender([copy], True) for k, copy in copies.items()}, 0.01, 5).values())
    )


def interleaved(contenders, seconds, rounds):
    """The median time of each, by name. The order reverses every round, so none always follows the same one."""
    samples = {name: [] for name in contenders}
    for turn in range(rounds):
        for name in list(contenders)[:: -1 if turn % 2 else 1]:
            samples[name].append(contenders[name].sample(seconds))
    return {name: median(times) for name, times in samples.items()}
