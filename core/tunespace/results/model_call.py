"""An exported model's `main`, called with torch tensors."""

from pathlib import Path
from typing import Any

import tvm
import tvm_ffi
from tvm import relax

from tunespace.api import Backend, Target
from tunespace.results.arguments import ALIGNMENT
from tunespace.results.kernel import on_torch_stream


class ModelCall:
    def __init__(self, library: Path, backend: Backend, target: Target, device_index: int = 0) -> None:
        backend.prepare(target)
        self._place = int(backend.device(target).dlpack_device_type()), device_index
        self._machine = relax.VirtualMachine(tvm.runtime.load_module(str(library)), tvm.device(*self._place))

    def __call__(self, *tensors: Any) -> list[Any]:
        import torch

        compact = [x.detach().contiguous() for x in tensors]
        aligned = [x.clone() if x.data_ptr() % ALIGNMENT else x for x in compact]  # TVM assumes it, and never checks
        with on_torch_stream(self._place):
            result = self._machine["main"](*map(tvm_ffi.from_dlpack, aligned))
        results = [result] if hasattr(result, "__dlpack__") else result
        # Copies: a result may be one of the model's constants, or in memory that TVM reuses without regard to streams.
        return [torch.from_dlpack(x).clone() for x in results]
