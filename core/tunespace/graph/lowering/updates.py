"""Writing a model's new state over the old, in the tensors that the caller keeps between calls."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace

from tunespace.kit import ops
from tunespace.kit.ops import Graph, Kind, Op, Value

WRITTEN_INTO = Op("written_into", Kind.OPAQUE)
"""Its second input, after its first, which is a kernel, has used that tensor as its output."""

_OVERWRITE = Op("overwrite", Kind.OPAQUE)  # a scatter without a start: its indices and its updates


def with_state_in_place(graph: Graph, state: Collection[str]) -> Graph:
    """Make each output that is named in `state` the tensor of the input of that name.

    A scatter that overwrites some rows of a tensor, and is its only reader, writes only those rows. Any other new
    value is copied over the old. Those outputs come last, so that all the readers of the old values run before them.
    """
    if not (updated := [name for name in graph.outputs if name in state]):
        return graph
    readers = Counter([*graph.roots, *(operand for value in graph.values() for operand in value.inputs)])
    chains = {name: _scatters_from(graph.inputs[name], graph.outputs[name], readers) for name in updated}
    starts = {kernel: position for chain in chains.values() for kernel, position in chain.items()}
    positions = (starts.get(value) for value in graph.values())  # `rewritten` offers copies, in this same order
    graph = ops.rewritten(graph, lambda value, _: None if (at := next(positions)) is None else _in_place(value, at))
    copied = {name: _copied(graph.outputs[name], graph.inputs[name]) for name in updated if not chains[name]}
    others = {name: value for name, value in graph.outputs.items() if name not in copied}
    return replace(graph, outputs=others | copied)


def _scatters_from(old: Value, new: Value, readers: Mapping[Value, int]) -> dict[Value, int]:
    """The scatters that lead from `old` to `new`, each with the position of the operand that it starts from.

    It is empty unless nothing else lies between the two, and nothing else reads a tensor that one of them overwrites.
    """
    chain: dict[Value, int] = {}
    while new is not old:
        if new.op.name == "reshape":
            new = new.inputs[0]
        elif (position := _start_of(new)) is not None:
            chain[new], new = position, new.inputs[position]
        else:
            return {}
        if chain and readers[new] > 1:
            return {}
    return chain


def _start_of(kernel: Value) -> int | None:
    """Of a kernel that only replaces some rows of one of its operands: the position of that operand."""
    result = kernel.attributes.get("result")
    if result is None or result.op.name != "scatter" or result.attributes["combine"] != "replace":
        return None
    start, *others = result.inputs
    while start.op.name == "reshape":
        start = start.inputs[0]
    parameters = kernel.attributes["parameters"]
    return parameters.index(start) if start in parameters and start not in ops.in_order(others) else None


def _in_place(kernel: Value, position: int) -> Value:
    result, parameters = kernel.attributes["result"], list(kernel.attributes["parameters"])
    operands = list(kernel.inputs)
    target, _ = operands.pop(position), parameters.pop(position)
    overwrite = replace(result, op=_OVERWRITE, inputs=result.inputs[1:])
    attributes = {**kernel.attributes, "parameters": tuple(parameters), "result": overwrite}
    attributes["name"] = attributes["name"].replace("scatter", "overwrite")
    writer = replace(kernel, inputs=tuple(operands), attributes=attributes)
    return Value(
        WRITTEN_INTO, (writer, ops.reshape(target, kernel.shape)), kernel.shape, kernel.dtype, {}, kernel.origins
    )


def _copied(new: Value, old: Value) -> Value:
    writer = replace(ops.kernel_of(ops.copy(new), [new], "write_back"), origins=new.origins)
    return Value(WRITTEN_INTO, (writer, old), old.shape, old.dtype, {}, new.origins)
