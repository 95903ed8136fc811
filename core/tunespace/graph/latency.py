"""How long one run of an exported model takes, measured in a worker on the library itself."""

from collections.abc import Sequence
from pathlib import Path
from statistics import median

import numpy as np
import tvm
from tvm import relax

from tunespace.api import Backend, Target
from tunespace.errors import TunespaceError
from tunespace.graph.bindings import dtype_of, relax_functions, shape_of
from tunespace.graph.shapes import evaluate
from tunespace.graph.sources import Model
from tunespace.kit import ir
from tunespace.measure.inputs import numpy_dtype
from tunespace.measure.pool import Pool
from tunespace.measure.worker import WorkerError

_TIMEOUT = 600.0
_SAMPLES, _SAMPLE_MILLISECONDS = 5, 100

Input = tuple[tuple[int, ...], str]


def measure_latency(model: Model, path: Path, backend: Backend, target: Target) -> float | None:
    """Time one run of the library, at the first size given for each dimension.

    The answer is None without the device, or if the inputs of `main` are unknown.
    """
    main = next((func for name, func in relax_functions(model.mod).items() if name.name_hint == "main"), None)
    if main is None or not backend.device_name(target):
        return None
    inputs: list[Input] = []
    for parameter in main.params:
        if (shape := shape_of(parameter)) is None:
            return None
        sizes = {symbol: model.dims[symbol.name][0] for symbol in ir.variables(shape) if model.dims.get(symbol.name)}
        extents = tuple(evaluate(size, sizes) or 0 for size in shape)
        if 0 in extents:
            return None
        inputs.append((extents, dtype_of(parameter)))
    with Pool(1) as pool:
        try:
            return pool.submit(_TIMEOUT, _time, path.resolve(), inputs, backend, target).result()
        except WorkerError as error:
            raise TunespaceError(f"{path} was written, but fails when it is run: {error.reason}") from None


def _time(path: Path, inputs: Sequence[Input], backend: Backend, target: Target) -> float:
    backend.prepare(target)
    device, rng = backend.device(target), np.random.default_rng(0)
    machine = relax.VirtualMachine(tvm.runtime.load_module(str(path)), device)
    # Integers are zero, which is an index into any table.
    values = [(rng.standard_normal(shape) * ir.is_float(dtype)).astype(numpy_dtype(dtype)) for shape, dtype in inputs]
    timer = machine.time_evaluator("main", device, number=1, repeat=_SAMPLES, min_repeat_ms=_SAMPLE_MILLISECONDS)
    return float(median(timer(*(tvm.runtime.tensor(value, device) for value in values)).results))
