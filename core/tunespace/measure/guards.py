"""A tensor with a pattern after it, which shows a write past its end. Kernels refuse an offset, so none is before."""

import numpy as np
import tvm

from tunespace.workloads import Parameter

_GUARD_BYTES = 64 << 10
_PATTERN = (np.arange(_GUARD_BYTES) * 89 % 251 + 1).astype(np.uint8)


class Guarded:
    def __init__(self, parameter: Parameter, device: tvm.runtime.Device) -> None:
        whole = tvm.runtime.empty((parameter.nbytes + _GUARD_BYTES,), "uint8", device)
        self.tensor = whole._create_view(parameter.shape, parameter.dtype)
        self._guard = whole._create_view((_GUARD_BYTES,), "uint8", parameter.nbytes)
        self._guard.copyfrom(_PATTERN)

    def is_intact(self) -> bool:
        """It is made whole again if not."""
        if not (intact := np.array_equal(self._guard.numpy(), _PATTERN)):
            self._guard.copyfrom(_PATTERN)
        return intact
