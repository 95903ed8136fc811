"""ONNX models, through TVM's importer."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from typing import Any

import tvm

from tunespace.environment import muted, optional
from tunespace.errors import TunespaceError, summary
from tunespace.graph.inputs import fixed_dimensions


def load(path: Path) -> Any:
    onnx = optional("onnx", "reading an ONNX model")
    try:
        model = onnx.load(path, format="protobuf")
    except Exception as error:  # protobuf's, or onnx's own about a missing file of weights
        raise TunespaceError(f"cannot read {path} as an ONNX model: {summary(error)}") from None
    if not model.graph.output:
        raise TunespaceError(f"cannot read {path} as an ONNX model: it holds no graph; export it again")
    return model


def convert(model: Any, shapes: Mapping[str, Sequence[int]]) -> tvm.IRModule:
    from tvm.relax.frontend.onnx import from_onnx

    weights = {weight.name for weight in model.graph.initializer}
    declared: dict[str, list[int | str]] = {
        given.name: [
            d.dim_value if d.dim_value > 0 else d.dim_param if d.dim_param.isidentifier() else f"{given.name}_{axis}"
            for axis, d in enumerate(given.type.tensor_type.shape.dim)
        ]
        for given in model.graph.input
        if given.name not in weights
    }
    sizes: dict[Any, Any] = dict(fixed_dimensions(declared, shapes))
    symbols = [size for shape in declared.values() for size in shape if isinstance(size, str) and size not in sizes]
    sizes |= {symbol: tvm.ir.Var(symbol, "int64") for symbol in symbols}
    printed = StringIO()  # the importer prints the operator that it fails on, and warns of each name that it mends
    try:
        with warnings.catch_warnings(), redirect_stdout(printed), muted():
            warnings.simplefilter("ignore")
            return from_onnx(model, {name: [sizes.get(dim, dim) for dim in dims] for name, dims in declared.items()})
    except Exception as error:
        where = printed.getvalue().partition(", with inputs")[0].replace("Error converting", " at").strip("\n")[:80]
        advice = "; it may take fixed shapes: give them with --shape INPUT=SIZES" if symbols else ""
        raise TunespaceError(f"TVM cannot import the ONNX model{where}: {summary(error)}{advice}") from None
