"""What a runner's process is asked to do. It keeps each workload's inputs and right results on the device."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from math import inf
from statistics import median

from tunespace.api import Backend, Binary, Context
from tunespace.machine import free_memory
from tunespace.measure.checker import Checker
from tunespace.measure.timing import SLOW_SECONDS, Timer, buffer_sets, interleaved, once
from tunespace.workloads.workload import Workload

_HOPELESS = 3.0
_STILL_IN_THE_RACE = (1.5, 1.25, 1.1, 1.0, 1.0, 1.0)
"""For each further turn beside the leader: the largest ratio of times at which a kernel still gets that turn."""
_CHECKER_SETS = 5  # about how many copies of a workload's buffers a checker holds


@dataclass
class _Bench:
    checker: Checker
    buffers: list[list[object]]
    backend: Backend
    context: Context
    leader: dict[str, Timer] = field(default_factory=dict)
    """The timer of the fastest kernel so far, under the digest of its code."""

    @property
    def sample_seconds(self) -> float:
        return 0.01 if self.context.target.is_cpu else 0.002

    def kernel(self, binary: Binary) -> Callable[..., object]:
        return self.backend.load(binary, self.context.target)["main"]

    def timer(self, kernel: Callable[..., object]) -> Timer:
        return Timer([partial(kernel, *buffer) for buffer in self.buffers], self.backend, self.context.target)


_benches: dict[str, _Bench] = {}
"""What this process holds for each workload, by its fingerprint."""


def load(workload: Workload, reference: Binary, backend: Backend, context: Context, kept: Collection[str]) -> int:
    """Run the reference, and drop the workloads that are not `kept`. Returns about how many bytes this one holds."""
    for fingerprint in _benches.keys() - kept:
        del _benches[fingerprint]
    target, nbytes = context.target, sum(parameter.nbytes for parameter in workload.parameters)
    if (needed := nbytes * (_CHECKER_SETS + 1 if target.is_cpu else 2)) > (free := free_memory()):
        raise MemoryError(f"checking it takes {needed / 2**30:.1f} GiB of memory, and {free / 2**30:.1f} are free")
    backend.prepare(target)
    checker = Checker(workload, backend.load(reference, target), backend.device(target), context)
    sets = buffer_sets(nbytes, backend, target)
    _benches[workload.fingerprint] = _Bench(checker, [checker.fresh_arguments() for _ in range(sets)], backend, context)
    return nbytes * (sets + _CHECKER_SETS)


def measure(fingerprint: str, binary: Binary, to_beat: float, leader: Binary | None) -> float | str:
    """Check a kernel and time it. Returns its seconds, or else a description of what it gets wrong."""
    bench = _benches[fingerprint]
    kernel = bench.kernel(binary)
    if (error := bench.checker.first_error(kernel)) is not None:
        return error
    rough = once(partial(kernel, *bench.buffers[0]), bench.backend, bench.context.target) if to_beat < inf else 0
    if rough > max(SLOW_SECONDS, _HOPELESS**2 * to_beat):  # one call is noisy, so it has to lose by far
        return rough
    timer = bench.timer(kernel)
    first = timer.sample(bench.sample_seconds)
    if first > _HOPELESS * to_beat:
        return first
    if leader is None:
        return interleaved([timer], bench.sample_seconds, rounds=3)[0]
    if leader.digest not in bench.leader:
        bench.leader = {leader.digest: bench.timer(bench.kernel(leader))}
    rival = bench.leader[leader.digest]
    ratios = [first / rival.sample(bench.sample_seconds)]
    for bound in _STILL_IN_THE_RACE:
        if median(ratios) > bound:
            break
        ratios.append(timer.sample(bench.sample_seconds) / rival.sample(bench.sample_seconds))
    return to_beat * median(ratios)


def compare(fingerprint: str, binaries: Sequence[Binary]) -> list[float]:
    bench = _benches[fingerprint]
    return interleaved([bench.timer(bench.kernel(binary)) for binary in binaries], 2 * bench.sample_seconds, rounds=8)
