"""`torch.compile(model, backend="tunespace", options={...})`, for inference.

The options are those of `tune_model`. Each shape of the inputs is tuned and compiled when it is first met.
"""

import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

import tunespace as ts
from tunespace.errors import TunespaceError

Compiled = Callable[..., Sequence[Any]]

_DEFAULT_TIME = "60s"


def backend(graph: torch.fx.GraphModule, _: Sequence[Any], options: Mapping[str, Any] | None = None) -> Compiled:
    compiled: dict[tuple[Any, ...], Compiled] = {}

    def run(*inputs: Any) -> Sequence[Any]:
        if torch.is_grad_enabled() and any(getattr(value, "requires_grad", False) for value in inputs):
            warnings.warn("tunespace computes no gradients, so this runs in PyTorch; use torch.no_grad()", stacklevel=2)
            return graph(*inputs)
        key = tuple((value.shape, value.dtype, value.device) if torch.is_tensor(value) else value for value in inputs)
        if key not in compiled:
            compiled[key] = _compile(graph, inputs, dict(options or {}))
        return compiled[key](*inputs)

    return run


class _WithNumbers(torch.nn.Module):
    """A graph with the sizes and other numbers among its inputs fixed."""

    def __init__(self, graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> None:
        super().__init__()
        self.graph_module = graph
        self.numbers = {i: given for i, given in enumerate(inputs) if not isinstance(given, torch.Tensor)}

    def forward(self, *tensors: torch.Tensor) -> Any:
        rest = iter(tensors)
        count = len(tensors) + len(self.numbers)
        return self.graph_module(*(self.numbers[i] if i in self.numbers else next(rest) for i in range(count)))


def _compile(graph: torch.fx.GraphModule, inputs: Sequence[Any], options: dict[str, Any]) -> Compiled:
    from tunespace.graph.sources import load_model
    from tunespace.runtime.model_call import ModelCall
    from tunespace.space.resolver import CHOICES

    tensors = [tensor.detach().contiguous() for tensor in inputs if isinstance(tensor, torch.Tensor)]
    target = options.pop("target", "cuda" if any(tensor.is_cuda for tensor in tensors) else "host")
    space = ts.resolve(target, **{name: options.pop(name) for name in (*CHOICES, "space") if name in options})
    try:
        if len({tensor.device for tensor in tensors}) != 1:
            raise TunespaceError("its tensors are not all on one device")
        program = torch.export.export(_WithNumbers(graph, inputs), tuple(tensor.clone() for tensor in tensors))
        outputs = program.graph_signature.output_specs
        if not all(isinstance(output.arg, torch.export.graph_signature.TensorArgument) for output in outputs):
            raise TunespaceError("it returns something other than tensors")
        model = load_model(program, space.target)
    except (TunespaceError, torch._dynamo.exc.TorchDynamoException, RuntimeError) as error:
        warnings.warn(f"tunespace leaves a graph to PyTorch: {error}", stacklevel=2)
        return graph
    if any(function.variants for function in model.functions):
        options.setdefault("time", None if "trials" in options else _DEFAULT_TIME)
        ts.tune_model(model, space, **options)
    with tempfile.TemporaryDirectory(prefix="tunespace-") as folder:
        library = Path(folder, "model.so")
        ts.export(model, library, space, **{name: options[name] for name in ("db", "jobs") if name in options})
        call = ModelCall(library, space.backend, space.target, tensors[0].device.index or 0)
    return lambda *values: call(*(value for value in values if isinstance(value, torch.Tensor)))
