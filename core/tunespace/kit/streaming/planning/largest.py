"""A launch with run-time sizes, as it is at the largest of them. Layouts are offered and ranked for that launch."""

from dataclasses import replace
from functools import lru_cache

from tunespace.kit.run_time_sizes import RunTimeSize, at_largest
from tunespace.kit.streaming.algebra import indices
from tunespace.kit.streaming.algebra.nodes import Node, in_order, make
from tunespace.kit.streaming.algebra.values import Tensor, load, rewritten
from tunespace.kit.streaming.planning.launches import Launch, Pass


@lru_cache(maxsize=64)
def at_its_largest(launch: Launch) -> Launch:
    """The launch with the same axes, by name, and fixed sizes. It is `launch` itself if that has no others."""
    bounds = (end for node in in_order([*launch.axes, *launch.expressions]) for end in (node.low, node.high))
    if not any(isinstance(size, RunTimeSize) for size in (*bounds, *(tensor.size for tensor in launch.tensors))):
        return launch
    return Launch(tuple(rewritten(launch.rows, _fixed)), tuple(map(_fixed_pass, launch.passes)))


def _fixed_pass(work: Pass) -> Pass:
    fixed = work.changed(lambda nodes: rewritten(nodes, _fixed))
    stores = tuple(replace(store, tensor=_fixed_tensor(store.tensor)) for store in fixed.stores)
    return replace(fixed, columns=tuple(rewritten(work.columns, _fixed)), stores=stores)


def _fixed_tensor(tensor: Tensor) -> Tensor:
    return replace(tensor, shape=tuple(map(at_largest, tensor.shape)))


def _fixed(_: Node, node: Node) -> Node:
    """A node without run-time sizes of its own. Its operands have none already."""
    match node.operation:
        case "sum":
            terms, offset = indices.terms_of(node)
            return indices.linear(
                ((_fixed(atom, atom), at_largest(n)) for atom, n in terms.items()), at_largest(offset)
            )
        case "quotient" | "remainder":
            dividend = _fixed(node.operands[0], node.operands[0])
            return getattr(indices, node.operation)(dividend, at_largest(node.detail))
        case "load":
            return load(_fixed_tensor(node.detail), *node.operands)
    return make(node.operation, node.dtype, node.operands, node.detail, at_largest(node.low), at_largest(node.high))
