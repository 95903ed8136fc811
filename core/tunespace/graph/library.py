"""One shared library, which needs only TVM's runtime, and perhaps a file of weights beside it."""

import json
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import tvm
from tvm import relax
from tvm_ffi import libinfo

from tunespace.api import Backend, Target
from tunespace.errors import TunespaceError, summary
from tunespace.graph.linking import Applied
from tunespace.graph.lowering.program import Program
from tunespace.graph.relax_modules.bindings import relax_functions
from tunespace.graph.weights import WeightFile, beside, bytes_in, write_weights
from tunespace.kit import ops, run_tool

MOST_EMBEDDED_BYTES = (2 << 30) - (32 << 20)
"""A library's code reaches its data by offsets of 32 bits, so the whole library has to be under 2 GiB."""


def write_library(
    applied: Applied,
    program: Program,
    manifest: Mapping[str, Any],
    backend: Backend,
    target: Target,
    path: Path,
    weights_beside: bool,
) -> None:
    """Write the library to `path`. `manifest` is the description that it gives of itself."""
    weights = applied.weights
    try:
        with tempfile.TemporaryDirectory(dir=path.parent) as name:
            folder, module = Path(name).resolve(), _compiled(applied, target, bool(program.entries))
            file = write_weights(weights, beside(path) if weights_beside else folder / "weights")
            (folder / "manifest").write_text(json.dumps(manifest))
            with file.path.open("rb") as written:
                (folder / "header").write_bytes(written.read(file.header_bytes))
            (folder / "data.s").write_text("\n".join(_assembly(weights, file, weights_beside)) + "\n")
            linker = str(backend.linker(target))
            run_tool([linker, "-c", "data.s"], folder)
            (folder / "support.o").write_bytes(_support_object(linker))
            # TVM would read a whole object into memory. A linker takes this script in its place, and reads the file.
            (folder / "script.o").write_text(f'INPUT("{folder / "data.o"}")\n')
            for part in ("support.o", "script.o"):
                module.import_module(tvm.runtime.load_static_library(str(folder / part), []))
            backend.link(module, target, path)
    except (ValueError, RuntimeError) as error:
        raise TunespaceError(f"cannot build the library: {summary(error)}") from None


def _compiled(applied: Applied, target: Target, is_from_graph: bool) -> tvm.runtime.Module:
    if relax_functions(applied.mod):
        # Not the target's own pipeline: on a GPU that would fuse again, and import dlight's intrinsics.
        pipeline = _plain_pipeline() if is_from_graph else "default_build"
        return relax.build(applied.mod, target.tvm, relax_pipeline=pipeline).mod
    functions = {name: func.with_attr("global_symbol", name.name_hint) for name, func in applied.mod.functions_items()}
    module = tvm.tirx.build(tvm.IRModule(functions), target.tvm)
    for kernel in applied.kernels:
        module.import_module(kernel)
    return module


def _plain_pipeline() -> tvm.transform.Pass:
    """TVM's `default_build` without its lowering of operators, which would turn each reshape into a copy."""
    names = """RemovePurityChecking CallTIRRewrite StaticPlanBlockMemory LowerAllocTensor KillAfterLastUse
        LowerRuntimeBuiltin ComputePrimValue VMShapeLower AttachGlobalSymbol"""
    return tvm.transform.Sequential([getattr(relax.transform, name)() for name in names.split()])


def _assembly(weights: Sequence[ops.Value], file: WeightFile, is_beside: bool) -> Iterator[str]:
    """The lines that define `tunespace_library`, as `support.c` declares it. Every field has 64 bits."""

    def pointer(label: str) -> str:
        return f".dc.a {label}\n.balign 8"

    yield from ('.section .note.GNU-stack,"",%progbits', ".data", ".balign 8")
    yield from (".globl tunespace_library", ".hidden tunespace_library", "tunespace_library:")
    yield from (pointer(".Lmanifest"), pointer(".Lheader"))
    yield f".quad {file.header_bytes}, {file.path.stat().st_size}, {int(is_beside)}, {len(weights)}"
    for number, (weight, offset) in enumerate(zip(weights, file.offsets, strict=True)):
        dtype = tvm.DataType(weight.dtype)
        yield f".quad {offset}, {bytes_in(weight)}, {dtype.type_code}, {dtype.bits}, {weight.rank}"
        yield pointer(f".Lshape{number}")
    for number, weight in enumerate(weights):
        yield f".Lshape{number}: .quad {', '.join(map(str, (*weight.shape, 0)))}"
    yield from (".section .rodata", '.Lmanifest: .incbin "manifest"', ".byte 0", ".balign 64")
    yield f'.Lheader: .incbin "{"header" if is_beside else "weights"}"'


@cache
def _support_object(compiler: str) -> bytes:
    includes = [f"-I{folder}" for folder in (libinfo.find_include_path(), libinfo.find_dlpack_include_path())]
    with tempfile.TemporaryDirectory(prefix="tunespace-") as folder:
        source = str(Path(__file__).with_name("support.c"))
        run_tool([compiler, "-std=gnu11", "-O2", "-fPIC", *includes, "-c", "-xc", source], Path(folder))
        return Path(folder, "support.o").read_bytes()
