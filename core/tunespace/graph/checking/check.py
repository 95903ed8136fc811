"""Compare a library with the original, and find the first node that differs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from math import sqrt
from pathlib import Path

import numpy as np

from tunespace.api import Arrays, Declined, Imported, SourceNode
from tunespace.errors import ModelMismatch, TunespaceError
from tunespace.graph.checking.cases import first_cases, second_cases
from tunespace.graph.checking.comparison import difference, is_rounded_alike, tolerance_for, typical_size
from tunespace.graph.checking.running import run_library, run_original
from tunespace.graph.passes import apply_passes
from tunespace.graph.sources import Model, model_of
from tunespace.kit import ops
from tunespace.kit.ops.values import FLOATS
from tunespace.space.space import Space

Build = Callable[[Model, Path], None]
"""Writes a model's library, with the same kernels as the library that is being checked."""

_ROUNDINGS = 16  # that a node, or the original's own way of computing it, may take
_SUM_NOISE = 1e-6  # of a float32 sum, for each unit of the size of its terms


@dataclass(frozen=True)
class ModelCheck:
    """How an exported library was compared with the original model."""

    is_checked: bool
    """Whether the comparison was made. A library that fails it is never written."""
    original: str = ""
    """The name of what the library was compared with."""
    shapes: list[dict[str, tuple[int, ...]]] = field(default_factory=list)
    """The inputs' shapes in each comparison."""
    reason: str = ""
    """Why the library was not checked, or not at a second size."""

    def __str__(self) -> str:
        if not self.is_checked:
            return f"not checked: {self.reason}"
        cases = ", and on ".join(map(_described, self.shapes))
        return f"agrees with {self.original} on {cases}" + (f"; {self.reason}" if self.reason else "")


@dataclass(frozen=True)
class Case:
    inputs: Arrays
    outputs: Arrays


@dataclass(frozen=True)
class Expectation:
    """What the original gives on each set of inputs, and why there are no more."""

    cases: Sequence[Case] = ()
    reason: str = ""
    tolerance: float | None = None


def expect(model: Model, entry: str, space: Space, inputs: Arrays | None, tolerance: float | None) -> Expectation:
    """Run the original, on the user's inputs or else on others, and again at a second size if the model has one."""
    if (imported := model.entries.get(entry)) is None:
        return Expectation(reason="only an imported model has an original to compare with")
    if isinstance(device := space.backend.loads_here(space.target), Declined):
        return Expectation(reason=f"the library cannot run here ({device.reason})")
    first = _first_that_runs(imported, first_cases(imported, model.dims) if inputs is None else [inputs])
    if isinstance(first, Declined):
        return Expectation(reason=f"{imported.original.name} cannot run the model here ({first.reason})")
    if not ops.symbols_in(value.shape for value in imported.graph.inputs.values()):
        return Expectation([first], "", tolerance)
    second = _first_that_runs(imported, second_cases(imported.graph, first.inputs, model.dims))
    if isinstance(second, Declined):
        return Expectation([first], f"not checked at a second size ({second.reason})", tolerance)
    return Expectation([first, second], "", tolerance)


def _first_that_runs(imported: Imported, candidates: Iterable[Arrays]) -> Case | Declined:
    refusal = None
    for inputs in candidates:
        if not isinstance(outputs := run_original(imported.original, "run", inputs), Declined):
            return Case(inputs, outputs)
        if outputs == refusal:  # other inputs made no difference
            break
        refusal = outputs if refusal is None else refusal
    return Declined("no size that was tried meets the model's requirements") if refusal is None else refusal


def check_library(
    model: Model, library: Path, expected: Mapping[str, Expectation], space: Space, build: Build
) -> ModelCheck:
    """Raise ModelMismatch unless each entry point gives what the original does, and leaves the same state."""
    checks = {entry: _check_entry(model, entry, library, each, space, build) for entry, each in expected.items()}
    reasons = [f"{entry}: " * (len(checks) > 1) + each.reason for entry, each in checks.items() if each.reason]
    shapes = [shape for each in checks.values() for shape in each.shapes]
    original = max(each.original for each in checks.values())
    return ModelCheck(all(each.is_checked for each in checks.values()), original, shapes, "; ".join(reasons))


def _check_entry(
    model: Model, entry: str, library: Path, expected: Expectation, space: Space, build: Build
) -> ModelCheck:
    if (imported := model.entries.get(entry)) is None or not expected.cases:
        return ModelCheck(False, reason=expected.reason)
    name = model.name if len(model.entries) == 1 else f"{entry} of {model.name}"
    graph, notes = imported.graph, [expected.reason]
    tolerance = expected.tolerance or tolerance_for((value.dtype for value in graph.values()), space.numerics)
    results = run_library(library, entry, [case.inputs for case in expected.cases], space)
    for case, outputs in zip(expected.cases, results, strict=True):
        inputs = _described(_shapes_of(case, imported))
        if isinstance(outputs, Declined):  # the library need not be at fault, since the device may be full
            raise ModelMismatch(f"{name} gives no result on {inputs}: {outputs.reason}")
        if (fault := _first_difference(outputs, {**case.inputs, **case.outputs}, tolerance)) is None:
            continue
        if (culprit := _culprit(model, imported, library, case, outputs, expected.tolerance, space, build)) is not None:
            detail = f"no node can be named, since {culprit.reason}" if isinstance(culprit, Declined) else culprit
            raise ModelMismatch(f"{name} differs from {imported.original.name} on {inputs}: {detail}\n  {fault}")
        notes.append(f"every node agrees on its own operands, but rounding adds up in {fault}")
    shapes = [_shapes_of(case, imported) for case in expected.cases]
    return ModelCheck(True, imported.original.name, shapes, "; ".join(filter(None, notes[:2])))


def _shapes_of(case: Case, imported: Imported) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in case.inputs.items() if name not in imported.state}


def _described(shapes: Mapping[str, Sequence[int]]) -> str:
    return ", ".join(f"{name} of shape {list(shape)}" for name, shape in shapes.items()) or "no input"


def _first_difference(got: Arrays, want: Arrays, tolerance: float) -> str | None:
    faults = ((name, difference(array, want[name], tolerance)) for name, array in got.items())
    return next((f"output {name}: {fault}" for name, fault in faults if fault), None)


def _culprit(
    model: Model,
    imported: Imported,
    library: Path,
    case: Case,
    outputs: Arrays,
    tolerance: float | None,
    space: Space,
    build: Build,
) -> str | Declined | None:
    """Name the first node whose result is not what the original makes of the same operands.

    None means that every node is right. The outputs then differ because the model magnifies rounding, as an argmax
    between two close values does.
    """
    graph, _ = apply_passes(imported.graph, space, model.dims)
    everything = {**{f"output {name}": value for name, value in graph.outputs.items()}, **graph.watched}
    try:
        build(
            model_of(model.name, {"main": replace(graph, outputs=everything)}, space, model.dims, {}),
            path := library.with_name("nodes.so"),
        )
    except TunespaceError as error:
        return Declined(str(error))
    if isinstance(ours := run_library(path, "main", [case.inputs], space)[0], Declined):
        return ours
    run_nodes = partial(run_original, imported.original, "run_nodes")
    tensors = {name: ours[name] for name in graph.watched}
    if isinstance(theirs := run_nodes(case.inputs, tensors), Declined):
        return theirs
    shaken = run_nodes(_shaken(case.inputs), _shaken(tensors)) or theirs
    for node in imported.nodes:
        if fault := _fault_of(node, {**case.inputs, **tensors}, theirs, shaken, tolerance, space):  # type: ignore[arg-type]
            return f"the first node that differs is {node.origin.node} ({node.origin.operator}): {fault}"
    repeated = {name: ours[f"output {name}"] if name in graph.outputs else case.inputs[name] for name in outputs}
    if _first_difference(outputs, repeated, 0) or not theirs:
        return Declined("the library gives other values when its nodes are watched")
    return None


def _fault_of(
    node: SourceNode, ours: Arrays, theirs: Arrays, shaken: Arrays, tolerance: float | None, space: Space
) -> str | None:
    operands = [ours[name] for name in node.operands if name in ours]
    floats = [array for array in operands if array.dtype.name in FLOATS]
    for name in (name for name in node.results if name in ours and name in theirs):
        got = ours[name]
        if floats and is_rounded_alike(got, theirs[name]):  # a kernel need not have the very floats that are watched
            continue
        allowed = tolerance or tolerance_for((array.dtype.name for array in (got, *floats)), space.numerics)
        # A sum that cancels is no closer to the truth than its terms are.
        terms = [typical_size(array) * sqrt(array.size / got.size) for array in floats if array.size > got.size > 0]
        noise = _SUM_NOISE * max(terms, default=0)
        if tolerance is None and shaken[name].shape == theirs[name].shape and got.dtype.name in FLOATS:
            noise = max(noise, _ROUNDINGS * _usual_change(theirs[name], shaken[name]))
        if fault := difference(got, theirs[name], allowed, noise):
            return fault
    return None


def _shaken(arrays: Arrays) -> Arrays:
    """The arrays with each float one step up or down. What a node makes of that shows how it magnifies rounding."""
    rng = np.random.default_rng(0)

    def shaken(array: ops.Array) -> ops.Array:
        ends = np.where(rng.random(array.shape, "float32") < 0.5, -np.inf, np.inf).astype(array.dtype)
        return np.where(np.isfinite(array) & (array != 0), np.nextafter(array, ends), array)

    return {name: shaken(array) if array.dtype.name in FLOATS else array for name, array in arrays.items()}


def _usual_change(before: ops.Array, after: ops.Array) -> float:
    """The median, which a few elements that jump, as a rounded one may, do not move."""
    with np.errstate(all="ignore"):
        return float(np.median(np.nan_to_num(np.abs(after.astype("float64") - before), posinf=0))) if before.size else 0
