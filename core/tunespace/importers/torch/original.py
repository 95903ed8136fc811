"""A PyTorch program as its eager mode runs it."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from tunespace.api import Arrays, Declined, Original
from tunespace.importers.torch.programs import FlatProgram
from tunespace.importers.torch.tensors import as_array, as_tensor
from tunespace.kit import summary


@dataclass
class Eager(Original):
    given: FlatProgram
    functional: FlatProgram
    """The same program without in-place operators. Its nodes are those that were converted."""
    state: Mapping[str, str]
    """The name of each buffer that is state, by the program's own name for it. The buffers themselves never change."""

    name = "PyTorch"

    def run(self, inputs: Arrays) -> Arrays | Declined:
        try:
            with _exactly():
                arguments = list(_arguments(self.given, inputs, self.state))
                kept = named_results(self.given, self.given.module(*arguments), self.state)
        except Exception as error:
            return Declined(summary(error, 200))
        for node, tensor in zip(self.given.placeholders, arguments, strict=True):
            if (name := self.given.weights.get(node.name, ("", None))[0]) in self.functional.changed:
                kept.setdefault(self.state[name], tensor)  # the program has changed it in place
        return {name: as_array(x) if torch.is_tensor(x) else np.asarray(x) for name, x in kept.items()}

    def run_nodes(self, inputs: Arrays, tensors: Arrays) -> Arrays | Declined:
        own = {}

        class OnOurOperands(torch.fx.Interpreter):
            def run_node(self, node: Any) -> Any:
                result = super().run_node(node)
                if node.name not in tensors or not torch.is_tensor(result):
                    return result
                own[node.name] = as_array(result)
                ours = as_tensor(tensors[node.name], result.device)
                is_alike = (ours.shape, ours.dtype) == (result.shape, result.dtype)
                return torch.empty_like(result).copy_(ours) if is_alike else result

        try:
            with _exactly():
                OnOurOperands(self.functional.module).run(
                    *_arguments(self.functional, inputs, self.state), enable_io_processing=False
                )
        except Exception as error:
            return Declined(summary(error, 200))
        return own


def named_results(program: FlatProgram, results: Any, state: Mapping[str, str]) -> dict[str, Any]:
    """What a program's module has returned, under the names of the graph's outputs."""
    leaves, count = pytree.tree_leaves(results), len(program.changed)
    own = {f"output{number}": result for number, result in enumerate(leaves[count:]) if result is not None}
    return own | {state[name]: result for name, result in zip(program.changed, leaves, strict=False)}


def _arguments(program: FlatProgram, inputs: Arrays, state: Mapping[str, str]) -> Iterator[Any]:
    for node in program.placeholders:
        example = node.meta.get("val")
        if node.name in program.weights:
            name, tensor = program.weights[node.name]
            yield torch.empty_like(tensor).copy_(as_tensor(inputs[state[name]], "cpu")) if name in state else tensor
        elif node.name not in inputs:
            yield example
        elif isinstance(example, torch.SymInt):
            yield int(inputs[node.name])
        else:  # with the example's order of axes in memory, which the program's views may rely on
            tensor = as_tensor(inputs[node.name], example.device)
            order = sorted(range(tensor.ndim), key=lambda axis: -_hint(example.stride(axis)))
            yield torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def _hint(size: Any) -> int:
    return size if isinstance(size, int) else size.node.hint or 0


@contextmanager
def _exactly() -> Iterator[None]:
    """No gradients, and no tf32, which PyTorch uses by default in convolutions on a GPU."""
    backends = torch.backends.cuda.matmul, torch.backends.cudnn
    settings = [(backends[0], "allow_tf32", False), (backends[1], "allow_tf32", False)]
    if hasattr(backends[1], "conv"):  # from PyTorch 2.9 on, the older settings cannot be read once these are used
        settings = [(owner, "fp32_precision", "ieee") for owner in (backends[0], backends[1].conv, backends[1].rnn)]  # type: ignore[misc]
    before = [(owner, name, getattr(owner, name)) for owner, name, _ in settings]
    try:
        for setting in settings:
            setattr(*setting)
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for setting in before:
            setattr(*setting)
