"""Apply a store to a model: as a Relax pass, or all the way to a shared library."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import tvm

from tunespace.api import Context, Declined
from tunespace.errors import NotFullyTuned, TunespaceError
from tunespace.graph.latency import measure_latency
from tunespace.graph.library import write_library
from tunespace.graph.linking import Applied, apply_kernels
from tunespace.graph.shapes import Sizes
from tunespace.graph.sources import Model, ModelLike, load_model
from tunespace.graph.tasks import ModelTask
from tunespace.measure.fork_server import fork_server
from tunespace.measure.site import worker_count
from tunespace.operations.best import Lookup
from tunespace.operations.list_tasks import Untuned, plan
from tunespace.runtime.result import Result, linkable
from tunespace.space.space import Space
from tunespace.space.targets import TargetLike
from tunespace.store.store import DEFAULT_PATH
from tunespace.textfiles import require_writable


@dataclass(frozen=True)
class Export:
    path: Path
    calls: float
    """The calls of TIR functions in one run of the model."""
    tuned_calls: float
    tuned_share: float
    """The share of the model's arithmetic that tuned kernels do, as far as its sizes are known."""
    fallbacks: list[Untuned]
    """The functions that have no measured kernel, each with its `name` and `reason`."""
    seconds: float | None
    """The time of one run of the library's `main`; None without the device, or for inputs of unknown size."""


def export(
    model: ModelLike,
    path: str | Path,
    target: TargetLike | Space | None = None,
    *,
    db: str | Path = DEFAULT_PATH,
    lock: str | Path | None = None,
    numerics: Mapping[str, bool] | None = None,
    shapes: Sizes | None = None,
    dims: Sizes | None = None,
    require_tuned: bool = False,
    jobs: int | None = None,
) -> Export:
    """Write one shared library that runs `model` under TVM's runtime, with the store's best kernel for each task.

    What is not tuned gets a default schedule; with `require_tuned` it raises NotFullyTuned, and nothing is written.
    """
    fork_server()
    path, lookup = Path(path).expanduser(), Lookup.of(target, db, lock, numerics)
    require_exportable(lookup, path)
    return export_model(load_model(model, lookup.target, shapes=shapes, dims=dims), path, lookup, require_tuned, jobs)


def export_model(
    loaded: Model,
    path: Path,
    lookup: Lookup,
    require_tuned: bool,
    jobs: int | None,
    guesses: Mapping[str, Result] | None = None,
) -> Export:
    """Export a loaded model.

    `guesses`, by fingerprint, stand in for the default schedule, and do not count as tuned.
    """
    tasks = plan([loaded]).tasks
    results = lookup.results([task.workload for task in tasks])
    fallbacks = _fallbacks(loaded, tasks, results, lookup, refuse=require_tuned)
    applied = _applied(loaded, {**(guesses or {}), **results}, lookup, jobs)
    write_library(applied, lookup.backend, lookup.target, path)
    if lookup.target.kind == "cuda" and not tvm.runtime.enabled("cuda"):
        warnings.warn(
            "without an NVIDIA driver here, TVM puts CUDA source into the library, and compiles it with fast math "
            "when it is loaded; export where the GPU is to ship the machine code that was timed",
            stacklevel=2,
        )
    tuned = [task for task in tasks if task.workload.fingerprint in results]
    work, tuned_work = (sum(task.weight * max(task.workload.operations, 1) for task in some) for some in (tasks, tuned))
    calls, tuned_calls = sum(function.calls for function in loaded.functions), sum(task.weight for task in tuned)
    seconds = measure_latency(loaded, path, lookup.backend, lookup.target)
    return Export(path, calls, round(tuned_calls, 6), tuned_work / work if work else 0.0, fallbacks, seconds)


def require_exportable(lookup: Lookup, path: Path) -> None:
    """Refuse a path or a target that no library can be written for. Call it before any long work."""
    require_writable(path, "library")
    if path.resolve() == lookup.db.resolve() or path.suffix.lower() in (".onnx", ".pt2", ".py", ".db", ".tar", ".wasm"):
        raise TunespaceError(f"the output {path} would be a shared library; name it so, as in {path.stem}.so")
    for tool in (lookup.backend.compiler(lookup.target), lookup.backend.linker(lookup.target)):
        if isinstance(tool, Declined):
            raise TunespaceError(f"cannot export for {lookup.target.name}: {tool.reason}")


def apply_store(
    target: TargetLike | Space | None = None,
    *,
    db: str | Path = DEFAULT_PATH,
    lock: str | Path | None = None,
    numerics: Mapping[str, bool] | None = None,
    dims: Sizes | None = None,
    require_tuned: bool = False,
) -> tvm.transform.Pass:
    """A Relax pass that gives each TIR function the store's best kernel, or else a default schedule.

    It lowers and fuses whatever operators are left, as `tune_model` does. The kernels become `external_mods`.
    """
    lookup = Lookup.of(target, db, lock, numerics)

    def apply(mod: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        loaded = load_model(mod, lookup.target, dims=dims)
        tasks = plan([loaded]).tasks
        results = lookup.results([task.workload for task in tasks])
        _fallbacks(loaded, tasks, results, lookup, refuse=require_tuned)
        return _applied(loaded, results, lookup, None).mod

    return tvm.transform.module_pass(apply, opt_level=0, name="tunespace.ApplyStore")


def _applied(model: Model, results: Mapping[str, Result], lookup: Lookup, jobs: int | None) -> Applied:
    kernels = {fingerprint: linkable(result) for fingerprint, result in results.items()}
    return apply_kernels(model, kernels, lookup.backend, Context(lookup.target), worker_count(jobs))


def _fallbacks(
    model: Model, tasks: Sequence[ModelTask], results: Mapping[str, object], lookup: Lookup, *, refuse: bool
) -> list[Untuned]:
    reason = f"has no record for {lookup.target.name} in {lookup.db}"
    missing = [Untuned(task.name, reason) for task in tasks if task.workload.fingerprint not in results]
    untunable = [function for function in model.functions if function.reason and not function.is_kept]
    found = [Untuned(function.label, function.reason) for function in untunable] + missing
    if found and refuse:
        reasons = (f"{skipped.name} {skipped.reason}" for skipped in found)
        raise NotFullyTuned("\n  ".join([f"{model.name} is not fully tuned:", *reasons]))
    return found
