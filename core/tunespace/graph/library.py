"""One shared library, which needs only TVM's runtime."""

from pathlib import Path

import tvm
from tvm import relax

from tunespace.api import Backend, Target
from tunespace.errors import TunespaceError, summary
from tunespace.graph.bindings import relax_functions
from tunespace.graph.linking import Applied
from tunespace.textfiles import replacing


def write_library(applied: Applied, backend: Backend, target: Target, path: Path) -> None:
    try:
        module = _compiled(applied, target)
        with replacing(path, "library") as draft:
            backend.link(module, target, draft)
    except (ValueError, RuntimeError) as error:
        raise TunespaceError(f"cannot build the library {path}: {summary(error)}") from None


def _compiled(applied: Applied, target: Target) -> tvm.runtime.Module:
    if relax_functions(applied.mod):
        # Not the target's own pipeline: on a GPU that would fuse again, and import dlight's intrinsics.
        return relax.build(applied.mod, target.tvm, relax_pipeline="default_build").mod
    functions = {name: func.with_attr("global_symbol", name.name_hint) for name, func in applied.mod.functions_items()}
    module = tvm.tirx.build(tvm.IRModule(functions), target.tvm)
    for kernel in applied.kernels:
        module.import_module(kernel)
    return module
