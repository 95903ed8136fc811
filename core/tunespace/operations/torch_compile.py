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
        if torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in inputs):
            warnings.warn("tunespace computes no gradients, so this runs in PyTorch; use torch.no_grad()", stacklevel=2)
            return graph(*inputs)
        key = tuple((x.shape, x.dtype, x.device) if isinstance(x, torch.Tensor) else x for x in inputs)
        if key not in compiled:
            compiled[key] = _compile(graph, inputs, dict(options or {}))
        return compiled[key](*inputs)

    return run


class _WithNumbers(torch.nn.Module):
    """A graph with the sizes and other numbers among its inputs fixed."""

    def __init__(self, graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> None:
        super().__init__()
        self.graph_module = graph
        self.numbers = {i: x for i, x in enumerate(inputs) if not isinstance(x, torch.Tensor)}

    def forward(self, *tensors: torch.Tensor) -> Any:
        rest = iter(tensors)
        count = len(tensors) + len(self.numbers)
        return self.graph_module(*(self.numbers[i] if i in self.numbers else next(rest) for i in range(count)))


def _compile(graph: torch.fx.GraphModule, inputs: Sequence[Any], options: dict[str, Any]) -> Compiled:
    from tunespace.graph.sources import load_model
    from tunespace.runtime.model_call import ModelCall
    from tunespace.space.resolver import CHOICES

    tensors = [x.detach().contiguous() for x in inputs if isinstance(x, torch.Tensor)]
    target = options.pop("target", "cuda" if any(x.is_cuda for x in tensors) else "host")
    space = ts.resolve(target, **{x: options.pop(x) for x in (*CHOICES, "space") if x in options})
    try:
        if len({x.device for x in tensors}) != 1:
            raise TunespaceError("its tensors are not all on one device")
        program = torch.export.export(_WithNumbers(graph, inputs), tuple(x.clone() for x in tensors))
        if not all(
            isinstance(x.arg, torch.export.graph_signature.TensorArgument) for x in program.graph_signature.output_specs
        ):
            raise TunespaceError("it returns something other than tensors")
        model = load_model(program, space.target)
    except (TunespaceError, torch._dynamo.exc.TorchDynamoException, RuntimeError) as error:
        warnings.warn(f"tunespace leaves a graph to PyTorch: {error}", stacklevel=2)
        return graph
    if any(x.variants for x in model.functions):
        options.setdefault("time", None if "trials" in options else _DEFAULT_TIME)
        ts.tune_model(model, space, **options)
    with tempfile.TemporaryDirectory(prefix="tunespace-") as folder:
        library = Path(folder, "model.so")
        ts.export(model, library, space, **{x: options[x] for x in ("db", "jobs") if x in options})
        call = ModelCall(library, space.backend, space.target, tensors[0].device.index or 0)
    return lambda *values: call(*(x for x in values if isinstance(x, torch.Tensor)))
