"""Give each TIR function of a model its kernels: the tuned ones, and a general one for whatever they leave."""

import hashlib
import tempfile
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import tvm
from tvm import tirx

from tunespace.api import Backend, Context, Declined, Lowered
from tunespace.errors import TunespaceError, summary
from tunespace.graph.dispatch import dispatcher
from tunespace.graph.fallback import default_schedule
from tunespace.graph.shapes import symbols_of
from tunespace.graph.sources import Model
from tunespace.graph.tasks import Function
from tunespace.kit import ir

Linkable = tuple[str, Callable[[], tvm.runtime.Module]]
"""A kernel's symbol, and the function that compiles it."""


@dataclass(frozen=True)
class Applied:
    mod: tvm.IRModule
    """The model, with its kernels among its `external_mods`."""
    kernels: list[tvm.runtime.Module]


def apply_kernels(
    model: Model, tuned: Mapping[str, Linkable], backend: Backend, context: Context, jobs: int
) -> Applied:
    """Replace each TIR function by a call to its kernels. `tuned` has those of the tuned tasks, by fingerprint."""
    mod = model.mod.clone()
    builds: dict[str, Future[tvm.runtime.Module]] = {}
    with ThreadPoolExecutor(jobs) as threads:

        def symbol_of(symbol: str, build: Callable[[], tvm.runtime.Module]) -> str:
            if symbol not in builds:
                builds[symbol] = threads.submit(lambda: as_object(build()))
            return symbol

        for function in (function for function in model.functions if not function.is_kept):
            variants = [variant for variant in function.variants if variant.workload.fingerprint in tuned]
            cases = [(variant.values, symbol_of(*tuned[variant.workload.fingerprint])) for variant in variants]
            if not cases or symbols_of(function.func):
                symbol = f"tunespace_general_{hashlib.sha256(_identity(function).encode()).hexdigest()[:16]}"
                cases.append(({}, symbol_of(symbol, partial(_general, function, symbol, backend, context))))
            mod[function.name] = dispatcher(function.func, cases)
        kernels = [build.result() for build in builds.values()]
    return Applied(mod.with_attr("external_mods", [*(mod.get_attr("external_mods") or ()), *kernels]), kernels)


def _identity(function: Function) -> str:
    static = not symbols_of(function.func) and function.variants
    return function.variants[0].workload.fingerprint if static else tvm.ir.save_json(function.func)


def _general(function: Function, symbol: str, backend: Backend, context: Context) -> tvm.runtime.Module:
    """Compile the kernel that serves every size of a function, with the default schedule."""
    func: tirx.PrimFunc = function.func
    if isinstance(refusal := backend.accepts(func, context.target), Declined):
        raise TunespaceError(f"{function.name.name_hint} does not compile for {context.target.name}: {refusal.reason}")
    try:
        if len(ir.blocks_of(func)) > 1:
            func = default_schedule(func, context.target)
        return backend.compile(Lowered(tvm.IRModule({"main": func})).named(symbol), context)
    except (ValueError, RuntimeError) as error:
        raise TunespaceError(
            f"{function.name.name_hint} does not compile for {context.target.name} with the default schedule: "
            f"{summary(error)}; schedule it yourself, and mark it with the attribute tirx.is_scheduled"
        ) from None


def as_object(module: tvm.runtime.Module) -> tvm.runtime.Module:
    """A compiled kernel as object code. TVM would run LLVM modules each by itself, unable to call one another."""
    with tempfile.TemporaryDirectory(prefix="tunespace-") as folder:
        path = str(Path(folder, "kernel.o"))
        module.write_to_file(path)
        linkable = tvm.runtime.load_static_library(path, [])
    for device_code in module.imports:
        linkable.import_module(device_code)
    return linkable
