"""Give each TIR function of a model its kernels: the tuned ones, and a general one for whatever they leave."""

import hashlib
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import tvm
from tvm import tirx

from tunespace.api import Backend, Context, Lowered, ir
from tunespace.errors import TunespaceError, summary
from tunespace.linking.dispatch import dispatcher
from tunespace.linking.fallback import default_schedule
from tunespace.linking.objects import as_object
from tunespace.model import Function, Model
from tunespace.model.shapes import symbols_of
from tunespace.results import Result


@dataclass(frozen=True)
class Applied:
    mod: tvm.IRModule
    """Its kernels are among its `external_mods`."""
    kernels: list[tvm.runtime.Module]


def apply_kernels(
    model: Model, results: Mapping[str, Result], backend: Backend, context: Context, jobs: int
) -> Applied:
    """`results` holds the tuned tasks, by fingerprint."""
    mod = model.mod.clone()
    builds: dict[str, Future[tvm.runtime.Module]] = {}
    with ThreadPoolExecutor(jobs) as threads:

        def symbol_of(symbol: str, build: Callable[[], tvm.runtime.Module]) -> str:
            if symbol not in builds:
                builds[symbol] = threads.submit(lambda: as_object(build()))
            return symbol

        for function in (x for x in model.functions if not x.is_kept):
            tuned = [x for x in function.variants if x.workload.fingerprint in results]
            cases = [(x.values, symbol_of(x.workload.symbol, results[x.workload.fingerprint].module)) for x in tuned]
            if not tuned or symbols_of(function.func):
                symbol = f"tunespace_general_{hashlib.sha256(_identity(function).encode()).hexdigest()[:16]}"
                cases.append(({}, symbol_of(symbol, partial(_general, function, symbol, backend, context))))
            mod[function.name] = dispatcher(function.func, cases)
        kernels = [x.result() for x in builds.values()]
    return Applied(mod.with_attr("external_mods", [*(mod.get_attr("external_mods") or ()), *kernels]), kernels)


def _identity(function: Function) -> str:
    static = not symbols_of(function.func) and function.variants
    return function.variants[0].workload.fingerprint if static else tvm.ir.save_json(function.func)


def _general(function: Function, symbol: str, backend: Backend, context: Context) -> tvm.runtime.Module:
    func: tirx.PrimFunc = function.func
    try:
        if len(ir.blocks_of(func)) > 1:
            func = default_schedule(func, context.target)
        return backend.compile(Lowered(tvm.IRModule({"main": func})).named(symbol), context)
    except (ValueError, RuntimeError) as error:
        raise TunespaceError(
            f"{function.name.name_hint} does not compile for {context.target.name} with the default schedule: "
            f"{summary(error)}; schedule it yourself, and mark it with the attribute tirx.is_scheduled"
        ) from None
