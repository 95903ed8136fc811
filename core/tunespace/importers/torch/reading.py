"""From a PyTorch program to a graph."""

import operator
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tunespace.api import Declare, Imported, SourceNode
from tunespace.importers.torch import indexing, layers, pointwise, programs, reductions, shapes
from tunespace.importers.torch.original import Eager, named_results
from tunespace.importers.torch.state import state_names
from tunespace.importers.torch.symbols import Symbols, require_guards
from tunespace.importers.torch.tensors import as_array, dtype_name, has_data, place_of, weight_value
from tunespace.importers.torch.walk import Walk, origin_of
from tunespace.kit import TunespaceError, ops
from tunespace.kit.ops import Value

_MODULES = (indexing, layers, pointwise, reductions, shapes)
CONVERTERS = {name: converter for module in _MODULES for name, converter in module.CONVERTERS.items()}


def read_programs(models: Mapping[str, Any], declare: Mapping[str, Declare]) -> dict[str, Imported]:
    given = [programs.load(each) if isinstance(each, Path) else each for each in models.values()]
    functional = list(map(programs.without_effects, given))
    for program in functional:
        programs.require_unchanged_inputs(program)
    flat = list(map(programs.flat, functional))
    entries = zip(models, given, flat, state_names(flat), strict=True)
    weights: dict[Any, Value] = {}  # by their place in memory, so that tied ones and shared ones are one value
    return {name: _read(original, own, state, weights, declare[name]) for name, original, own, state in entries}


def _read(
    given: Any, program: programs.FlatProgram, names: Mapping[str, str], weights: dict[Any, Value], declare: Declare
) -> Imported:
    """`names` has the name of each buffer that is state, by the program's own name for it."""
    symbols, state = Symbols(), dict[str, Value]()
    tensors = {node.name: node.meta["val"] for node in program.inputs if isinstance(node.meta.get("val"), torch.Tensor)}
    numbers = [node for node in program.inputs if isinstance(node.meta.get("val"), torch.SymInt)]
    declared = {
        name: (symbols.declared_shape(name, example, program.ranges), dtype_name(example.dtype))
        for name, example in tensors.items()
    }
    declared |= {node.name: ([], "int64") for node in numbers}
    inputs = declare({node.name: declared[node.name] for node in program.inputs if node.name in declared})
    for name, tensor in (each for each in program.weights.values() if each[0] in names):
        with ops.converting(ops.Origin(name, "buffer")):
            if (shared := names[name]) in inputs:
                raise ops.CannotConvert("an input has the same name", "rename one of them")
            state[shared] = weight_value(shared, tensor)
            buffer = ops.placeholder(shared, state[shared].shape, state[shared].dtype)
            inputs[shared] = replace(buffer, attributes={**buffer.attributes, "is_state": True})
    walk = Walk(CONVERTERS, symbols)
    with ops.recording() as steps:
        arguments = _arguments(program, inputs, symbols, names, weights)
        with ops.converting(ops.Origin("inputs", "guards")):
            require_guards(given, {node.name: arguments[node] for node in program.inputs})
        results = walk.run(program.module, list(arguments.values()))
    outputs = {name: _as_value(x) for name, x in named_results(program, results, names).items()}
    if not outputs:
        raise TunespaceError("the program returns nothing; return its results from forward")
    watched = {node.name: x for node, x in walk.results.items() if node.op == "call_function" and isinstance(x, Value)}
    nodes = [_source_node(node) for node in walk.results if node.name in watched]
    original, examples = Eager(programs.flat(given), program, names), _examples(programs.flat(given), inputs)
    return Imported(ops.Graph(inputs, outputs, steps, watched), nodes, original, examples, state)


def _arguments(
    program: programs.FlatProgram,
    inputs: dict[str, Value],
    symbols: Symbols,
    state: Mapping[str, str],
    weights: dict[Any, Value],
) -> dict[Any, Any]:
    """What each placeholder stands for. New weights are added to `weights`."""
    arguments: dict[Any, Any] = {}
    for node in program.placeholders:
        example = node.meta.get("val")
        with ops.converting(ops.Origin(node.name, "weight" if node.name in program.weights else "input")):
            if node.name in program.weights:
                name, tensor = program.weights[node.name]
                value = weight_value(name, tensor)
                arguments[node] = inputs[state[name]] if name in state else weights.setdefault(place_of(tensor), value)
            elif isinstance(example, torch.SymInt):
                arguments[node] = ops.measured(inputs[node.name])
                symbols.bind(example, arguments[node])
            elif node.name in inputs:
                arguments[node] = inputs[node.name]
                for size, ours in zip(example.shape, inputs[node.name].shape, strict=True):
                    symbols.bind(size, ours)
            else:  # a number that the program was specialised for
                arguments[node] = example
    return arguments


def _as_value(result: Any) -> Value:
    return result if isinstance(result, Value) else ops.constant(result)


def _source_node(node: Any) -> SourceNode:
    producer = node.args[0] if node.target is operator.getitem else node
    return SourceNode(origin_of(producer), [operand.name for operand in producer.all_input_nodes], [node.name])


def _examples(program: programs.FlatProgram, inputs: dict[str, Value]) -> dict[str, ops.Array]:
    given = {
        node.name: example
        for node, example in zip(program.inputs, program.examples, strict=False)
        if node.name in inputs
    }
    if len(program.examples) != len(program.inputs) or not all(
        has_data(x) or isinstance(x, int) for x in given.values()
    ):
        return {}
    arrays = {name: np.asarray(x) if isinstance(x, int) else as_array(x) for name, x in given.items()}
    return arrays if all(array.dtype.name == inputs[name].dtype for name, array in arrays.items()) else {}
