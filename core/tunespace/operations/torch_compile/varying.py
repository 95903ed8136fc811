"""The sizes that `torch.compile` has left symbolic, as symbols of our own trace, and the range that it serves."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from math import ceil, log2
from typing import Any

import torch
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import Graph, GraphModule, Node, Proxy
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.fx.proxy import GraphAppendingTracer
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from tunespace.graph.shapes import TuningPoints

Symbol = Any
"""One of SymPy's."""

_SMALLEST = 2  # PyTorch gives the sizes 0 and 1 graphs of their own
_END_OF_THE_FIRST_RANGE = 16
_MOST_WITH_WIDE_RANGES = 2  # symbols; with more, the largest tensors of a wide range would dwarf those of the call


class MustBeFixed(Exception):
    """Some sizes are used in a way that a library could not follow, so the graph is traced again with their values."""

    def __init__(self, positions: Collection[int]) -> None:
        self.positions = positions


def formula_of(size: Any) -> Any:
    """A traced number as an int or as SymPy's expression."""
    return size.node.expr if isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool) else size


def symbols_of(example: Any) -> set[Symbol]:
    """The symbols of a traced number, or of a tensor's shape and strides."""
    sizes = (*example.shape, *example.stride()) if torch.is_tensor(example) else [example]
    return {symbol for size in sizes for symbol in getattr(formula_of(size), "free_symbols", ())}


def value_of(size: Any, values: Mapping[Symbol, Any]) -> Any:
    """A traced size, given its symbols' values. Those may be numbers, SymInts or FX's proxies."""
    formula = formula_of(size)
    return sympy_interp(PythonReferenceAnalysis, dict(values), formula) if symbols_of(size) else int(formula)


def computed(size: Any, nodes: Mapping[Symbol, Node], graph: Graph) -> Node | int:
    """Add the nodes that compute a traced size from those that hold its symbols."""
    tracer = GraphAppendingTracer(graph)
    result = value_of(size, {symbol: Proxy(node, tracer) for symbol, node in nodes.items()})
    if not isinstance(result, Proxy):
        return int(result)
    result.node.meta["val"] = size
    return result.node


class VaryingSizes:
    """Dynamo passes each symbolic size as an input of the graph. Those that are extents of tensors may vary here too.

    Tracing to ATen can assume more about a size than Dynamo did, and Dynamo would not check that. So the trace has
    symbols of its own, and `serves` checks what it has assumed about them.
    """

    def __init__(self, graph: GraphModule, inputs: Sequence[Any], fixed: Collection[int]) -> None:
        """`fixed` has the positions of the sizes that keep their values, and of the tensors that keep their shapes."""
        self._examples = [node.meta.get("example_value") for node in graph.graph.nodes if node.op == "placeholder"]
        self._inputs = {
            formula_of(example): position
            for position, example in enumerate(self._examples)
            if isinstance(example, torch.SymInt) and formula_of(example).is_Symbol
        }
        self._environment = ShapeEnv(specialize_zero_one=True, duck_shape=False)
        self.mode = FakeTensorMode(shape_env=self._environment, allow_non_fake_inputs=True)
        self.sizes = {position: self._symbol(position, inputs[position]) for position in self._free(inputs, fixed)}
        """Our symbolic size for each input that is one."""
        self._first = {position: inputs[position] for position in self.sizes}
        self._marked, self._points = self._marked_ranges(inputs), dict[Symbol, TuningPoints]()

    def _free(self, inputs: Sequence[Any], fixed: Collection[int]) -> list[int]:
        tensors = {position: each for position, each in enumerate(inputs) if torch.is_tensor(each)}
        plain = {position: each for position, each in tensors.items() if is_plain(each)}
        sharers = Counter(each.untyped_storage()._cdata for each in plain.values())
        extents, pinned = set[Symbol](), set[Symbol]()
        for position, tensor in tensors.items():
            example = self._examples[position]
            is_alone = position in plain and sharers[tensor.untyped_storage()._cdata] == 1
            if is_alone and position not in fixed and symbols_of(example) <= self._inputs.keys():
                extents.update(map(formula_of, example.shape))
            elif torch.is_tensor(example):
                pinned.update(symbols_of(example))
        positions = (position for symbol, position in self._inputs.items() if symbol in extents - pinned)
        return [position for position in positions if position not in fixed and inputs[position] >= _SMALLEST]

    def _symbol(self, position: int, value: int) -> Any:
        source = ConstantSource(f"size{position}")
        symbol = self._environment.create_symbol(value, source, DimDynamic.DYNAMIC)
        return self._environment.create_symintnode(symbol, hint=value, source=source)

    def _marked_ranges(self, inputs: Sequence[Any]) -> dict[int, tuple[int, int]]:
        """The ranges that the user has given with `mark_dynamic`, by the position of the size."""
        return {
            self._inputs[symbol]: (marked.min or _SMALLEST, marked.max)
            for tensor, example in zip(inputs, self._examples, strict=True)
            for marked in getattr(tensor, "_dynamo_dynamic_range", ())
            if marked.max and (symbol := formula_of(example.shape[marked.dim])) in self._inputs
        }

    def varies(self, position: int) -> bool:
        """Whether an input is a size that may vary, or a tensor whose layout follows from such sizes."""
        symbols = symbols_of(self._examples[position])
        return symbols <= self._inputs.keys() and any(self._inputs[symbol] in self.sizes for symbol in symbols)

    def traced_inputs(self, inputs: Sequence[Any]) -> list[Any]:
        """The inputs with our symbols for the sizes that vary, and with fake tensors."""
        given = [self.sizes.get(position, value) for position, value in enumerate(inputs)]
        values = {symbol: given[position] for symbol, position in self._inputs.items()}
        for position, tensor in enumerate(inputs):
            if torch.is_tensor(tensor) and self.varies(position):
                example = self._examples[position]
                shape, strides = ([value_of(n, values) for n in sizes] for sizes in (example.shape, example.stride()))
                with self.mode:
                    given[position] = torch.empty_strided(shape, strides, dtype=tensor.dtype, device=tensor.device)
            elif torch.is_tensor(tensor):
                given[position] = self.mode.from_tensor(tensor, static_shapes=True)
        return given

    @property
    def symbols(self) -> dict[Symbol, int]:
        """The symbols that the trace has not needed a value for, each with the position of the input that gives it."""
        return {formula_of(size): position for position, size in self.sizes.items() if formula_of(size).is_Symbol}

    def fixing(self, symbols: Collection[Symbol]) -> MustBeFixed:
        return MustBeFixed([position for position, size in self.sizes.items() if symbols_of(size) & set(symbols)])

    def settle(self) -> dict[Symbol, TuningPoints]:
        """Once the graph is traced: choose the range of each symbol, around its first value."""
        is_wide = len(self.symbols) <= _MOST_WITH_WIDE_RANGES
        step = 2 if is_wide else 1  # bits, so a range spans a factor of 4 or of 2
        for symbol, position in self.symbols.items():
            high = max(_END_OF_THE_FIRST_RANGE, 1 << ceil(log2(self._first[position]) / step) * step)
            low = (high >> step) + 1 if high > _END_OF_THE_FIRST_RANGE else _SMALLEST
            (low, high), known = self._marked.get(position, (low, high)), self._environment.var_to_range[symbol]
            low, high = int(max(low, known.lower)), int(min(high, known.upper))
            points = TuningPoints.of(low, high, is_fine=len(self.symbols) == 1)
            self._points[symbol] = points if is_wide or position in self._marked else TuningPoints.down_to(low, [high])
        return self._points

    def serves(self, inputs: Sequence[Any]) -> bool:
        """Whether the sizes of a call lie within the ranges, and are as the trace has assumed."""
        guards = self._environment.produce_guards_expression(list(self.sizes.values()), ignore_static=False)
        values = [inputs[position] for position in self.sizes]
        if guards and not self._environment.evaluate_guards_expression(guards, values):
            return False
        ranges = ((self._points[symbol], position) for symbol, position in self.symbols.items())
        return all(points.low <= inputs[position] <= max(points) for points, position in ranges)


def is_plain(tensor: Any) -> bool:
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
