"""A tensor followed by a known pattern, which shows a write past its end.

No pattern precedes the tensor, because kernels refuse a tensor that starts at an offset.
"""

import numpy as np
import tvm

from tunespace.workloads.workload import Parameter

_GUARD_BYTES = 64 << 10
_PATTERN = (np.arange(_GUARD_BYTES) * 89 % 251 + 1).astype(np.uint8)


class Guarded:
    def __init__(self, parameter: Parameter, device: tvm.runtime.Device) -> None:
        whole = tvm.runtime.empty((parameter.nbytes + _GUARD_BYTES,), "uint8", device)
        self.tensor = whole._create_view(parameter.shape, parameter.dtype)
        self._guard = whole._create_view((_GUARD_BYTES,), "uint8", parameter.nbytes)
        # TVM's RPC drops a view's offset in a copy to or from the host, and keeps it in one on the device.
        self._staging = tvm.runtime.empty((_GUARD_BYTES,), "uint8", device)
        self._restore()

    def is_intact(self) -> bool:
        """Whether the pattern is unchanged. A damaged pattern is written again."""
        if not (intact := np.array_equal(self._guard.copyto(self._staging).numpy(), _PATTERN)):
            self._restore()
        return intact

    def _restore(self) -> None:
        self._staging.copyfrom(_PATTERN).copyto(self._guard)
