"""An exported model's `main`, called with torch tensors."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi
from tvm import relax

from tunespace.api import Backend, Target
from tunespace.runtime.arguments import ALIGNMENT
from tunespace.runtime.kernel import on_torch_stream


class ModelCall:
    def __init__(self, library: Path, backend: Backend, target: Target, device_index: int = 0) -> None:
        backend.prepare(target)
        self._place = int(backend.device(target).dlpack_device_type()), device_index
        module = tvm.runtime.load_module(str(library))
        self._machine = backend.guarded(relax.VirtualMachine)(module, tvm.device(*self._place))
        self._guarded_call = backend.guarded(self._call)

    def __call__(self, *tensors: Any) -> list[Any]:
        return self._guarded_call(tensors)

    def _call(self, tensors: Sequence[Any]) -> list[Any]:
        import torch

        compact = [tensor.detach().contiguous() for tensor in tensors]
        # TVM assumes that a tensor is aligned, and never checks.
        aligned = [tensor.clone() if tensor.data_ptr() % ALIGNMENT else tensor for tensor in compact]
        with on_torch_stream(self._place):
            result = self._machine["main"](*map(tvm_ffi.from_dlpack, aligned))
        results = [result] if hasattr(result, "__dlpack__") else result
        # They are copied because a result may be one of the model's constants, which the caller must not change.
        return [torch.from_dlpack(result).clone() for result in results]
