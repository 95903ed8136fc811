"""From an ONNX model to a graph."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import onnx

from tunespace.api import Declare, Imported, SourceNode
from tunespace.importers.onnx import (
    attention,
    blockwise,
    control,
    indexing,
    layers,
    math,
    quantized,
    reductions,
    resize,
    shapes,
)
from tunespace.importers.onnx.original import OnnxRuntime
from tunespace.importers.onnx.scope import Scope, origin_of
from tunespace.importers.onnx.tensors import dtype_of, size_stated_by, skeleton_of
from tunespace.kit import TunespaceError, ops

_MODULES = (control, indexing, layers, math, quantized, reductions, resize, shapes)
CONVERTERS = {name: converter for module in _MODULES for name, converter in module.CONVERTERS.items()}
_CONVERTERS_BY_DOMAIN = {"": CONVERTERS, "com.microsoft": {**attention.CONVERTERS, **blockwise.CONVERTERS}}


def read_model(given: Any, declare: Declare, unrolled_steps: int) -> Imported:
    skeleton = skeleton_of(given)
    model = skeleton.model
    with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        model = onnx.shape_inference.infer_shapes(model)  # the converters name what is wrong with a model
    weights = {*skeleton.weights, *(tensor.name for tensor in model.graph.initializer)}
    inputs = declare(_declared(each for each in model.graph.input if each.name not in weights))
    scope = Scope.of_model(model, _CONVERTERS_BY_DOMAIN, unrolled_steps)
    scope.values.update({**inputs, **{name: skeleton.weight_value(name) for name in skeleton.weights}})
    with ops.recording() as steps:
        results = scope.convert(model.graph)
    outputs = {output.name: value for output, value in zip(model.graph.output, results, strict=True)}
    if len(outputs) < len(results):
        raise TunespaceError("the model lists one of its outputs twice; list each once")
    nodes = [
        SourceNode(origin_of(node), list(node.input), list(filter(None, node.output))) for node in model.graph.node
    ]
    watched = {name: scope.value(name) for node in nodes for name in node.results}
    return Imported(ops.Graph(inputs, outputs, steps, watched), nodes, OnnxRuntime(skeleton))


def _declared(inputs: Iterable[Any]) -> dict[str, tuple[list[ops.Size], str]]:
    symbols: dict[str, str] = {}

    def size(dimension: Any, place: str) -> ops.Size:
        if isinstance(stated := size_stated_by(dimension), int):
            return stated
        written = stated or place
        name = ops.identifier(written)
        while written not in symbols and name in symbols.values():
            name += "_"
        return ops.symbolic(symbols.setdefault(written, name))

    declared = {}
    for given in inputs:
        tensor = given.type.tensor_type
        if not given.type.HasField("tensor_type") or not tensor.HasField("shape"):
            raise TunespaceError(
                f"input {given.name} is no tensor of a known rank; declare its type and shape in the model"
            )
        shape = [size(dimension, f"{given.name}_{axis}") for axis, dimension in enumerate(tensor.shape.dim)]
        declared[given.name] = shape, dtype_of(tensor.elem_type)
    return declared
