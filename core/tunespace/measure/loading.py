"""A binary as a function to call, whether the back end loads it or has a runner of its own."""

from dataclasses import dataclass, field
from math import isfinite
from typing import Any

import numpy as np
import tvm

from tunespace.api import Backend, Binary, DeviceRunner, Execution, Target
from tunespace.space.registry import installed
from tunespace.space.space import Space
from tunespace.space.targets import backend_for, find_target


def where_tensors_live(backend: Backend, target: Target) -> tuple[Backend, Target]:
    """The back end and the target that hold a kernel's tensors and run its reference: the host's, for a runner."""
    if backend.runner(target) is None:
        return backend, target
    host = find_target("llvm", installed())  # any processor of this kind, since another machine may build for it
    return backend_for(host, installed()), host


def cycles_on(space: Space, seconds: float) -> int | None:
    """A time in cycles, if the space's back end has a runner that counts them."""
    runner = space.backend.runner(space.target)
    return round(seconds * runner.hertz) if runner and runner.hertz else None


@dataclass
class RunnerKernel:
    """Called like a loaded kernel, with the host's tensors. Each call goes through the runner, and is timed by it."""

    runner: DeviceRunner
    binary: Binary
    seconds: list[float] = field(default_factory=list)
    """The time of each call so far."""

    def __call__(self, *arguments: Any) -> None:
        tensors = {i: tvm.runtime.from_dlpack(x) for i, x in enumerate(arguments) if hasattr(x, "__dlpack__")}
        given = [tensors[i].numpy() if i in tensors else argument for i, argument in enumerate(arguments)]
        execution = self.runner.run(self.binary, given)
        if not isinstance(execution, Execution) or len(execution.arguments) != len(given):
            raise TypeError(f"the runner must return an Execution with all {len(given)} arguments, in order")
        self.seconds.append(self._seconds_of(execution))
        for index, tensor in tensors.items():
            if (array := execution.arguments[index]) is None:
                continue
            if not isinstance(array, np.ndarray) or (array.shape, array.dtype) != (
                given[index].shape,
                given[index].dtype,
            ):
                needed = f"{given[index].dtype} of shape {given[index].shape}"
                raise TypeError(f"the runner must return its argument {index + 1} as an array of {needed}")
            if array.tobytes() != tensor.numpy().tobytes():  # an input may lie in read-only memory
                tensor.copyfrom(array)

    def _seconds_of(self, execution: Execution) -> float:
        if execution.cycles is not None and not self.runner.hertz:
            raise ValueError("the runner counts cycles, and has to state its hertz")
        seconds = execution.seconds if execution.cycles is None else execution.cycles / (self.runner.hertz or 1)
        if seconds is None or not isfinite(seconds) or seconds <= 0:
            raise ValueError(f"the runner gives a time of {seconds}; it has to count all of a kernel's work")
        return float(seconds)
