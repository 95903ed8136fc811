"""Running a library, and an original that asks for it, in a worker process, where a crash does no harm."""

from collections.abc import Mapping, Sequence
from functools import partial
from math import nan
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import tvm
from tvm import relax

from tunespace.api import Arrays, Backend, Declined, Original, Target
from tunespace.errors import TunespaceError
from tunespace.kit import ir, ops
from tunespace.measure.pool import Pool
from tunespace.measure.timing import Call, Timer, interleaved
from tunespace.measure.worker import WorkerError
from tunespace.runtime.model import LoadedModel, open_library
from tunespace.space.space import Space

_TIMEOUT = 1800.0
_SAMPLES, _SAMPLE_SECONDS = 5, 0.1


def in_a_worker(function: Any, *arguments: Any) -> Any:
    """The function's result, or else Declined with the reason why it failed."""
    with Pool(1) as pool:
        try:
            return pool.submit(_TIMEOUT, function, *arguments).result()
        except WorkerError as error:
            return Declined(error.reason)


def run_original(original: Original, method: str, *arguments: Arrays) -> Arrays | Declined:
    run = getattr(original, method)
    return in_a_worker(run, *arguments) if original.runs_apart else run(*arguments)


def run_library(path: Path, entry: str, cases: Sequence[Arrays], space: Space) -> list[Arrays | Declined]:
    results = in_a_worker(_outputs, path.resolve(), entry, cases, space.backend)
    return (
        [Declined(f"the library crashes: {results.reason}")] * len(cases) if isinstance(results, Declined) else results
    )


def _outputs(path: Path, name: str, cases: Sequence[Arrays], backend: Backend) -> list[Arrays | Declined]:
    """What an entry point returns for each case, and the state after it. A case also has the state before."""
    model = LoadedModel(path, backend=backend)
    entry = model[name]

    def run(inputs: Arrays) -> Arrays | Declined:
        state = {name: tensor for name, tensor in model.state.items() if name in inputs}
        for name, tensor in state.items():
            tensor.copyfrom(inputs[name])
        try:
            results = entry(*map(inputs.__getitem__, entry.inputs))
        except TunespaceError as error:
            return Declined(str(error))
        outputs = dict(zip(entry.outputs, results if isinstance(results, tuple) else [results], strict=True))
        return outputs | {name: tensor.numpy() for name, tensor in state.items()}

    return list(map(run, cases))


def plain_inputs(manifest: Mapping[str, Any], dims: Mapping[str, Sequence[int]], fill: int) -> Arrays | None:
    """Inputs at the first size given for each dimension, with every integer `fill`. None if a size is unknown."""
    inputs, rng = {}, np.random.default_rng(0)
    for entry in manifest["inputs"] or ():
        if any(not isinstance(size, int) and not dims.get(size) for size in entry["shape"]):
            return None
        shape = [size if isinstance(size, int) else dims[size][0] for size in entry["shape"]]
        values = rng.standard_normal(shape, "float32") if ir.is_float(entry["dtype"]) else np.full(shape, fill)
        inputs[entry["name"]] = np.asarray(values).astype(ops.numpy_dtype(entry["dtype"]))
    return None if manifest["inputs"] is None else inputs


def measure_latency(path: Path, candidates: Sequence[Arrays], space: Space) -> float | None:
    """Time one run of the library, on the first of the inputs that it takes. None if it takes none of them."""
    for inputs in candidates:
        if not isinstance(seconds := in_a_worker(_time, path.resolve(), inputs, space.backend, space.target), Declined):
            return seconds
    return None


def _time(path: Path, inputs: Arrays, backend: Backend, target: Target) -> float | Declined:
    backend.prepare(target)
    (module, manifest), device = open_library(path), backend.device(target)
    machine = relax.VirtualMachine(module, device)
    tensors = [tvm.runtime.tensor(array, device) for array in inputs.values()]
    if target.is_gpu and manifest["reads_back"] and backend.runner(target) is None:
        # A GPU's stopwatch records its calls, which cannot be done with one that waits for a value.
        timer = machine.time_evaluator(
            manifest["function"], device, number=1, repeat=_SAMPLES, min_repeat_ms=round(1e3 * _SAMPLE_SECONDS)
        )
        return float(median(timer(*tensors).results))
    return seconds_in_library(partial(machine[manifest["function"]], *tensors), path, backend, target, _SAMPLE_SECONDS)


def seconds_in_library(call: Call, library: Path, backend: Backend, target: Target, sample: float) -> float | Declined:
    """The time of a call into a loaded library, by the back end's clock. Each sample takes about `sample` seconds."""
    if (runner := backend.runner(target)) is None:
        return interleaved([partial(Timer([call], backend, target).sample, sample)], _SAMPLES)[0]
    if isinstance(counter := runner.cycle_counter(library), Declined):
        return Declined(f"the back end {backend.name} cannot time it: {counter.reason}")
    start = counter()
    call()
    return (counter() - start) / (runner.hertz or nan)
