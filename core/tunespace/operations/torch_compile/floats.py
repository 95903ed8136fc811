"""Python floats that `torch.compile` has left symbolic, such as a norm's epsilon. A library has them as constants."""

from collections.abc import Sequence
from typing import Any

import torch


def take_as_numbers(graph: torch.fx.GraphModule) -> list[int]:
    """Dynamo passes each such float as a tensor, only to read it with `item`. Make the graph take the number instead.

    Returns the positions of those inputs.
    """
    inputs = [node for node in graph.graph.nodes if node.op == "placeholder"]
    positions = [position for position, node in enumerate(inputs) if _is_wrapped_float(node)]
    for node in (inputs[position] for position in positions):
        for item in list(node.users):
            item.replace_all_uses_with(node)
            graph.graph.erase_node(item)
    graph.recompile()
    return positions


def unwrapped(inputs: Sequence[Any], positions: Sequence[int]) -> list[Any]:
    values = list(inputs)
    for position in positions:
        values[position] = values[position].item()
    return values


def _is_wrapped_float(node: torch.fx.Node) -> bool:
    example = node.meta.get("example_value")
    is_number = torch.is_tensor(example) and example.ndim == 0 and example.dtype == torch.float64 and example.is_cpu
    return is_number and {(user.op, user.target) for user in node.users} == {("call_method", "item")}
