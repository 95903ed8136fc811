"""`torch.compile(model, backend="tunespace", options={...})`, for inference.

The options are those of `tune_model`. Each shape of the inputs is tuned and compiled when it is first met. Where
PyTorch has made sizes symbolic, that one compilation serves a whole range of them.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch


def backend(
    graph: torch.fx.GraphModule, _: Sequence[Any], options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    import tunespace.api  # noqa: F401 - it refuses an unsupported TVM before anything imports one
    from tunespace.operations.torch_compile.compilations import Compilations
    from tunespace.operations.torch_compile.floats import take_as_numbers, unwrapped

    floats = take_as_numbers(graph)
    compilations = Compilations(graph, options or {}, floats)

    def run(*given: Any) -> Any:
        inputs = unwrapped(given, floats)
        if torch.is_grad_enabled() and any(getattr(value, "requires_grad", False) for value in inputs):
            warnings.warn("tunespace computes no gradients, so this runs in PyTorch; use torch.no_grad()", stacklevel=2)
            return graph(*inputs)
        return compilations.function_for(inputs)(*inputs)

    return run
