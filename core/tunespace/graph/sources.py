"""Read a model from any of the forms in which users have one."""

import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import tvm
from tvm import relax, tirx

from tunespace.api import Target
from tunespace.environment import muted
from tunespace.errors import TunespaceError, summary, unknown
from tunespace.graph import from_onnx, from_torch
from tunespace.graph.bindings import relax_functions, shape_of
from tunespace.graph.fusion import fused
from tunespace.graph.inputs import fixed_dimensions
from tunespace.graph.shapes import Sizes, parse_sizes, symbols_of
from tunespace.graph.tasks import Function, functions_of
from tunespace.kit import ir
from tunespace.workloads.scripts import from_script, split_script
from tunespace.workloads.sources import load_workload

ModelLike: TypeAlias = Any
"""A path to `.onnx` or `.pt2`, an ONNX ModelProto, an ExportedProgram, an IRModule, or any workload."""

_SUFFIXES = (".onnx", ".pt2")


@dataclass(frozen=True)
class Model:
    name: str
    mod: tvm.IRModule
    """The fused module. Its Relax functions, if it has any, only call TIR functions."""
    dims: Mapping[str, tuple[int, ...]]
    """The model's symbolic dimensions, each with the sizes that the user gave for it, if any."""
    functions: list[Function]


def is_model(given: ModelLike) -> bool:
    """Whether `given` is a model's file or a framework's object, as opposed to a module or a workload."""
    if isinstance(given, str | Path):
        return str(given).strip().lower().endswith(_SUFFIXES)
    return isinstance(given, (_class("onnx", "ModelProto"), _class("torch.export", "ExportedProgram")))


def load_model(given: ModelLike, target: Target, *, shapes: Sizes | None = None, dims: Sizes | None = None) -> Model:
    """Read and fuse a model. `shapes` fixes inputs for good; `dims` names sizes to tune for, and keeps it general."""
    if isinstance(given, Model):
        return given
    fixed, sizes = parse_sizes(shapes, "shape of"), parse_sizes(dims, "sizes of")
    name, mod = _read(given, fixed)
    try:
        with muted():  # TVM warns, from C++, of each gather
            mod = fused(mod, target.tvm)
    except (ValueError, TypeError, RuntimeError, AssertionError, NotImplementedError) as error:
        advice = "; fix its inputs' shapes with --shape" if _dimensions(mod) else ""
        raise TunespaceError(f"TVM cannot lower {name or 'the module'}: {summary(error)}{advice}") from None
    known = _dimensions(mod)
    found = dict.fromkeys(known.values(), ()) | {_symbol(given, known): n for given, n in sizes.items()}
    given_sizes = {k: v for k, v in found.items() if v}
    return Model(name or "the module", mod, found, functions_of(mod, name, given_sizes))


def _read(given: ModelLike, shapes: Mapping[str, Sequence[int]]) -> tuple[str, tvm.IRModule]:
    name = ""
    if isinstance(given, str | Path) and is_model(given):
        given = Path(str(given).strip()).expanduser()
        if not given.is_file():
            raise TunespaceError(f"cannot read the model {given}: there is no such file; check the path")
        name = re.sub(r"[.@]", "_", given.stem)
        given = from_onnx.load(given) if given.suffix.lower() == ".onnx" else from_torch.load(given)
    elif isinstance(given, str | Path) and (script := split_script(str(given))):
        name, given = script[1] or script[0].stem, from_script(*script)
    if isinstance(given, _class("onnx", "ModelProto")):
        return name, from_onnx.convert(given, shapes)
    if isinstance(given, _class("torch.export", "ExportedProgram")):
        given = from_torch.convert(given)
    elif isinstance(given, _class("torch.nn", "Module")):
        raise TunespaceError("pass torch.export.export(module, example_inputs), and not the module itself")
    elif isinstance(given, tirx.PrimFunc | relax.Function):
        symbol = str(given.attrs.get("global_symbol", "main"))
        given = tvm.IRModule({symbol: given.with_attr("global_symbol", symbol)})
    elif not isinstance(given, tvm.IRModule):
        workload = load_workload(given)
        name, given = workload.name, tvm.IRModule({"main": workload.original or workload.func})
    return name, _with_shapes(given, shapes)


def _with_shapes(mod: tvm.IRModule, shapes: Mapping[str, Sequence[int]]) -> tvm.IRModule:
    if not shapes:
        return mod
    if not (functions := relax_functions(mod)):
        raise TunespaceError("--shape is for the inputs of a model; give a TIR function's sizes with --dim")
    inputs = {parameter.name: shape_of(parameter) or [] for func in functions.values() for parameter in func.params}
    declared = {name: [getattr(size, "name", ir.constant(size)) for size in shape] for name, shape in inputs.items()}
    sizes, mod = fixed_dimensions(declared, shapes), mod.clone()
    for name, func in functions.items():
        own = {variable.name for variable in ir.variables([shape_of(parameter) or [] for parameter in func.params])}
        mod[name] = func.bind_symbolic_vars({k: v for k, v in sizes.items() if k in own})
    return mod


def _dimensions(mod: tvm.IRModule) -> dict[str, str]:
    """The symbolic dimensions of the inputs: by name, and by `INPUT.AXIS`, for those that an exporter named."""
    if not (functions := relax_functions(mod)):
        return {symbol.name: symbol.name for func in mod.functions.values() for symbol in symbols_of(func)}
    known: dict[str, str] = {}
    for parameter in (parameter for func in functions.values() for parameter in func.params):
        extents = shape_of(parameter) or getattr(parameter.ty, "values", None) or []
        for axis, extent in enumerate(extents):
            known |= {variable.name: variable.name for variable in ir.variables(extent)}
            if isinstance(extent, tvm.ir.Var):
                known[f"{parameter.name}.{axis}"] = extent.name
    return known


def _symbol(name: str, known: Mapping[str, str]) -> str:
    found = known.get(name) or next((v for k, v in known.items() if k.lower() == name.lower()), None)
    if found is None:
        raise unknown("symbolic dimension", name, known.values())
    return found


def _class(module: str, name: str) -> Any:
    """A library's class, without importing the library. If it has not been imported, no object of it can exist."""
    return getattr(sys.modules.get(module), name, type("Absent", (), {}))
