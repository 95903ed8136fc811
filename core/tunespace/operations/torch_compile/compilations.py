"""The compiled forms of one graph, and which of them serves a call."""

import warnings
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import torch

from tunespace.errors import summary
from tunespace.operations.torch_compile.frozen import Frozen
from tunespace.operations.torch_compile.libraries import Settings
from tunespace.operations.torch_compile.partition import partitioned
from tunespace.operations.torch_compile.varying import MustBeFixed, VaryingSizes, is_plain

Function = Callable[..., Any]

_MOST_SETS_OF_FLOATS = 4


class Compilations:
    def __init__(self, graph: torch.fx.GraphModule, options: Mapping[str, Any], floats: Sequence[int]) -> None:
        """`floats` has the positions of the inputs that are Python floats."""
        self._floats, self._seen_floats = floats, set[str]()
        self._graph, self._options, self._frozen = graph, options, Frozen()
        self._by_layout: dict[tuple[Any, ...], Function] = {}
        self._for_ranges: list[tuple[VaryingSizes, tuple[Any, ...], Function]] = []
        """Each with the key of the inputs that do not vary."""

    def function_for(self, inputs: Sequence[Any]) -> Function:
        if self._floats and not self._may_compile_for([inputs[position] for position in self._floats]):
            warnings.warn(
                "tunespace leaves a graph to PyTorch: a float in it keeps changing; make it a tensor", stacklevel=2
            )
            return self._graph
        if not self._frozen.is_intact(inputs):
            self._by_layout.clear()
            self._for_ranges.clear()
        if (key := _key(inputs, self._frozen.positions)) not in self._by_layout:
            self._by_layout[key] = self._serving(inputs) or self._compiled(inputs)
        return self._by_layout[key]

    def _may_compile_for(self, floats: Sequence[float]) -> bool:
        """Each set of values needs libraries of its own, so only the first few get them."""
        if len(self._seen_floats) < _MOST_SETS_OF_FLOATS:
            self._seen_floats.add(repr(floats))
        return repr(floats) in self._seen_floats

    def _serving(self, inputs: Sequence[Any]) -> Function | None:
        for sizes, key, function in self._for_ranges:
            if key == _key(inputs, self._frozen.positions, sizes) and sizes.serves(inputs):
                return function
        return None

    def _compiled(self, inputs: Sequence[Any]) -> Function:
        settings = Settings.of(self._options, inputs)
        with self._frozen.reading(inputs):
            try:
                return self._for_a_range(inputs, settings) or self._partitioned(inputs, settings, None)
            except Exception as error:  # whatever eager can run has to run
                warnings.warn(f"tunespace leaves a graph to PyTorch: {summary(error)}", stacklevel=3)
                return self._graph

    def _for_a_range(self, inputs: Sequence[Any], settings: Settings) -> Function | None:
        """Compile with as many sizes symbolic as can be. The answer is None if none can."""
        fixed = set(self._frozen.positions)
        while (sizes := VaryingSizes(self._graph, inputs, fixed)).sizes:
            try:
                function = self._partitioned(inputs, settings, sizes)
            except MustBeFixed as request:
                fixed.update(request.positions or sizes.sizes)
            except Exception:  # PyTorch can trace some operators only at fixed sizes
                return None
            else:
                self._for_ranges.append((sizes, _key(inputs, self._frozen.positions, sizes), function))
                return function
        return None

    def _partitioned(self, inputs: Sequence[Any], settings: Settings, sizes: VaryingSizes | None) -> Function:
        return partitioned(self._graph, inputs, self._frozen.positions, settings, sizes)


def _key(inputs: Sequence[Any], frozen: Container[int], sizes: VaryingSizes | None = None) -> tuple[Any, ...]:
    """All that a trace depends on: the numbers, and the tensors' layouts, with which of them share their memory.

    It leaves out whatever varies with `sizes`.
    """
    first_with: dict[int, int] = {}

    def described(position: int, value: Any) -> Any:
        varies = sizes is not None and sizes.varies(position)
        if not torch.is_tensor(value):
            return None if varies else repr(value)
        if not is_plain(value):
            return type(value)
        shared = first_with.setdefault(value.untyped_storage()._cdata, position)
        return None if varies else (value.shape, value.stride()), value.dtype, value.device, shared

    return tuple(described(position, value) for position, value in enumerate(inputs) if position not in frozen)
