"""The nodes of a traced graph that compute symbolic sizes, and how a stretch that is cut out of it gets those."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from tunespace.operations.torch_compile.varying import Symbol, VaryingSizes, computed, formula_of, symbols_of


class SizeNodes:
    """Moves all arithmetic on sizes to the start of a graph, where it reads no tensor and ends no stretch."""

    def __init__(self, graph: Graph, placeholders: Mapping[int, Node], sizes: VaryingSizes | None) -> None:
        self._graph, self._sizes = graph, sizes
        self.points = sizes.settle() if sizes else {}
        self.inputs = {symbol: placeholders[position] for symbol, position in (sizes.symbols if sizes else {}).items()}
        """The placeholder that holds each symbol's value."""
        if sizes is None:
            return
        nodes = list(graph.nodes)
        with graph.inserting_before(next(node for node in nodes if node.op != "placeholder")):
            numbers = {node: self._number_for(node, sizes) for node in nodes if self._is_known_number(node)}
        for user in nodes:
            user.args, user.kwargs = map_arg((user.args, user.kwargs), lambda each: numbers.get(each, each))
        for node in reversed(list(graph.nodes)):
            if node.op != "placeholder" and self._is_known_number(node) and not node.users:
                graph.erase_node(node)

    def __contains__(self, node: Node) -> bool:
        return isinstance(node.meta.get("val"), torch.SymInt) and self._is_known_number(node)

    def _is_known_number(self, node: Node) -> bool:
        example = node.meta.get("val")
        is_traced = isinstance(example, torch.SymInt | torch.SymFloat | torch.SymBool)
        return is_traced and self._sizes is not None and symbols_of(example) <= self.inputs.keys()

    def _number_for(self, node: Node, sizes: VaryingSizes) -> Any:
        """What takes the place of a traced number. A float, such as the root of a head's size, has to be fixed."""
        example = node.meta["val"]
        if isinstance(example, torch.SymInt):
            return computed(example, self.inputs, self._graph)
        if isinstance(example, torch.SymBool):
            return node
        if symbols_of(example):
            raise sizes.fixing(symbols_of(example))
        return float(formula_of(example))

    def within(self, stretch: Graph, numbers: Sequence[Node]) -> tuple[list[Symbol], dict[Node, Any]]:
        """Compute `numbers` in a stretch that has only its placeholders so far, from the shapes of those.

        The stretch gains a placeholder for each symbol that no shape shows. Returns those symbols, and the new nodes.
        """
        if self._sizes is None:
            return [], {}
        shown: dict[Symbol, tuple[Node, int]] = {}
        for node in stretch.nodes:
            for axis, size in enumerate(node.meta["val"].shape):
                if formula_of(size) in self.inputs:
                    shown.setdefault(formula_of(size), (node, axis))
                elif symbols_of(size):  # the importer would take it for a new dimension
                    raise self._sizes.fixing(symbols_of(size))
        needed = set().union(*(symbols_of(node.meta["val"]) for node in numbers))
        unshown = [symbol for symbol in self.inputs if symbol in needed and symbol not in shown]
        for symbol in unshown:
            size, node = self.inputs[symbol].meta["val"], stretch.placeholder(f"with_{symbol}")
            with self._sizes.mode:
                node.meta["val"], shown[symbol] = _tensor_with(size), (node, 0)
        held = {
            symbol: stretch.call_function(torch.ops.aten.sym_size.int, shown[symbol])
            for symbol in self.inputs
            if symbol in needed
        }
        return unshown, {node: computed(node.meta["val"], held, stretch) for node in numbers}

    def tensor_with(self, symbol: Symbol) -> Node:
        """Add a node for a tensor whose only purpose is that its length is the value of `symbol`."""
        return self._graph.call_function(_tensor_with, (self.inputs[symbol],))


def _tensor_with(length: Any) -> Any:
    return torch.zeros(length, dtype=torch.uint8, device="cpu")
