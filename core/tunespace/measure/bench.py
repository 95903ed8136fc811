"""What a runner's process is asked to do. It keeps each workload's inputs and right results on the device."""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from math import inf
from statistics import median

from tunespace.api import Backend, Binary, Context, DeviceRunner, Target
from tunespace.machine import free_memory
from tunespace.measure.checker import Checker, Mismatch
from tunespace.measure.loading import RunnerKernel, where_tensors_live
from tunespace.measure.timing import SLOW_SECONDS, Timer, buffer_sets, interleaved
from tunespace.measure.turns import turn_on_gpu
from tunespace.timeline import span
from tunespace.workloads.workload import Workload

_HOPELESS = 3.0
_STILL_IN_THE_RACE = (1.5, 1.25, 1.1, 1.0, 1.0, 1.0)
"""For each further turn beside the leader: the largest ratio of times at which a kernel still gets that turn."""
_CHECKER_SETS = 5  # about how many copies of a workload's buffers a checker holds
_FIRST_ROUNDS, _FINAL_ROUNDS = 3, 8


@dataclass
class _LoadingBench:
    """Times the kernels that a back end loads, by its stopwatch."""

    checker: Checker
    buffers: list[list[object]]
    backend: Backend
    target: Target
    turn: Callable[[], AbstractContextManager[None]]
    leader: dict[str, Timer] = field(default_factory=dict)
    """The timer of the fastest kernel so far, under the digest of its code."""

    def measure(self, binary: Binary, to_beat: float, leader: Binary | None) -> float | Mismatch:
        kernel = self.kernel_of(binary)
        if (error := self.checker.first_error(kernel, binary.preparations)) is not None:
            return error
        calls = self._calls(kernel, binary)
        with self.turn(), span("timing"):
            return self._seconds(calls, to_beat, leader)

    def kernel_of(self, binary: Binary) -> Callable[..., object]:
        return self.backend.load(binary, self.target)["main"]

    def _seconds(self, calls: Sequence[Callable[[], object]], to_beat: float, leader: Binary | None) -> float:
        seconds = self._sample_seconds
        rough = self.backend.stopwatch(calls[:1], self.target)(1) if to_beat < inf else 0
        if rough > max(SLOW_SECONDS, _HOPELESS**2 * to_beat):  # one call is noisy, so it has to lose by far
            return rough
        timer = Timer(calls, self.backend, self.target)
        first = timer.sample(seconds)
        if first > _HOPELESS * to_beat:
            return first
        if leader is None:
            return interleaved([partial(timer.sample, seconds)], _FIRST_ROUNDS)[0]
        if leader.digest not in self.leader:
            self.leader = {leader.digest: self._timer(leader)}
        rival = self.leader[leader.digest]
        ratios = [first / rival.sample(seconds)]
        for bound in _STILL_IN_THE_RACE:
            if median(ratios) > bound:
                break
            ratios.append(timer.sample(seconds) / rival.sample(seconds))
        return to_beat * median(ratios)

    def compare(self, binaries: Sequence[Binary]) -> list[float]:
        calls = [self._calls(self.kernel_of(binary), binary) for binary in binaries]
        with self.turn():
            timers = [Timer(each, self.backend, self.target) for each in calls]
            return interleaved([partial(timer.sample, 2 * self._sample_seconds) for timer in timers], _FINAL_ROUNDS)

    @property
    def _sample_seconds(self) -> float:
        return 0.01 if self.target.is_cpu else 0.002

    def _calls(self, kernel: Callable[..., object], binary: Binary) -> list[Callable[[], object]]:
        """A call of the kernel on each set of buffers. Operands are prepared now, and so outside the measured time."""
        return [partial(kernel, *self.checker.with_prepared(binary.preparations, each)) for each in self.buffers]

    def _timer(self, binary: Binary) -> Timer:
        return Timer(self._calls(self.kernel_of(binary), binary), self.backend, self.target)


@dataclass
class _RunnerBench:
    """Times kernels by a back end's own runner. The runs that check a kernel also time it."""

    checker: Checker
    runner: DeviceRunner

    def measure(self, binary: Binary, to_beat: float, leader: Binary | None) -> float | Mismatch:
        kernel = RunnerKernel(self.runner, binary)
        if (error := self.checker.first_error(kernel, binary.preparations)) is not None:
            return error
        if self.runner.is_deterministic or kernel.seconds[0] > _HOPELESS * to_beat:
            return kernel.seconds[0]
        return median([kernel.seconds[0], *(self._once(binary) for _ in range(_FIRST_ROUNDS - 1))])

    def compare(self, binaries: Sequence[Binary]) -> list[float]:
        rounds = 1 if self.runner.is_deterministic else _FINAL_ROUNDS
        return interleaved([partial(self._once, binary) for binary in binaries], rounds)

    def kernel_of(self, binary: Binary) -> Callable[..., object]:
        return RunnerKernel(self.runner, binary)

    def _once(self, binary: Binary) -> float:
        kernel = RunnerKernel(self.runner, binary)
        kernel(*self.checker.with_prepared(binary.preparations, self.checker.fresh_arguments()))
        return kernel.seconds[0]


_benches: dict[str, _LoadingBench | _RunnerBench] = {}
"""What this process holds for each workload, by its fingerprint."""


def load(
    workload: Workload, reference: Binary, backend: Backend, context: Context, kept: Collection[str], is_local: bool
) -> int:
    """Run the reference, and drop the workloads that are not `kept`. Returns about how many bytes this one holds."""
    for fingerprint in _benches.keys() - kept:
        del _benches[fingerprint]
    runner, nbytes = backend.runner(context.target), sum(parameter.nbytes for parameter in workload.parameters)
    backend.prepare(context.target)
    backend, target = where_tensors_live(backend, context.target)
    if (needed := nbytes * (_CHECKER_SETS + 1 if target.is_cpu else 2)) > (free := free_memory()):
        raise MemoryError(f"checking it takes {needed / 2**30:.1f} GiB of memory, and {free / 2**30:.1f} are free")
    if runner is not None:
        backend.prepare(target)
    module, device = backend.load(reference, target), backend.device(target)
    turn = turn_on_gpu if is_local and target.is_gpu else nullcontext
    context = replace(context, target=target)
    checker = Checker(workload, module, device, context, runs_are_dear=runner is not None, turn=turn)
    with span("buffers", workload.name):
        buffers = [checker.fresh_arguments() for _ in range(0 if runner else buffer_sets(nbytes, backend, target))]
    bench = _RunnerBench(checker, runner) if runner else _LoadingBench(checker, buffers, backend, target, turn)
    _benches[workload.fingerprint] = bench
    return nbytes * (len(buffers) + _CHECKER_SETS)


def free_bytes(backend: Backend, target: Target) -> int:
    """The memory that is free for tensors, or 0 if the device does not tell."""
    backend, target = where_tensors_live(backend, target)
    return free_memory() if target.is_cpu else int(backend.device(target).available_global_memory or 0)


def measure(fingerprint: str, binary: Binary, to_beat: float, leader: Binary | None) -> float | Mismatch:
    """Check a kernel and time it. Returns its seconds, or else what it gets wrong."""
    return _benches[fingerprint].measure(binary, to_beat, leader)


def check(fingerprint: str, binary: Binary, sizes: Sequence[int]) -> Mismatch | None:
    """Check a kernel that takes some run-time sizes before the workload's parameters."""
    bench = _benches[fingerprint]
    return bench.checker.first_error(partial(bench.kernel_of(binary), *sizes), binary.preparations)


def compare(fingerprint: str, binaries: Sequence[Binary]) -> list[float]:
    return _benches[fingerprint].compare(binaries)
