"""A compiled kernel that is safe to call on the caller's own arrays."""

import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from numbers import Real
from typing import Any

import numpy as np
import tvm
import tvm_ffi

from tunespace.api import Backend, Binary, Target, ir
from tunespace.errors import TunespaceError
from tunespace.results.arguments import ALIGNMENT, Argument
from tunespace.workloads import Parameter

_CUDA = 2  # DLPack's device type


class Kernel:
    """Call it with the workload's parameters in order, outputs included.

    It takes NumPy arrays, torch tensors and anything DLPack. An argument that is misaligned, not contiguous,
    on another device, or an output that overlaps another argument, goes through a copy. On CUDA it runs on
    torch's current stream.
    """

    def __init__(self, binary: Binary, parameters: Sequence[Parameter], backend: Backend, target: Target) -> None:
        backend.prepare(target)
        self._function = binary.load()["main"]
        self._parameters = parameters
        self._device = backend.device(target)
        self._kind = int(self._device.dlpack_device_type())
        self._tensors = [
            (index, x.shape, tvm_ffi.dtype(x.dtype), x.nbytes, x.is_written)
            for index, x in enumerate(parameters)
            if x.shape is not None
        ]

    def __call__(self, *values: Any) -> None:
        if len(values) != len(self._parameters):
            names = ", ".join(x.name for x in self._parameters)
            raise TunespaceError(f"the kernel takes {len(self._parameters)} arguments ({names}), not {len(values)}")
        if not self._call_directly(values):
            self._call_carefully(values)

    def _call_directly(self, values: Sequence[Any]) -> bool:
        """The usual call, in microseconds. False, with nothing done, if any argument needs a closer look."""
        arguments, device = list(values), None
        spans: list[tuple[int, int, bool]] = []
        for index, shape, dtype, nbytes, is_written in self._tensors:
            value = values[index]
            try:
                tensor = tvm_ffi.from_dlpack(value, require_alignment=ALIGNMENT, require_contiguous=True)
            except (BufferError, TypeError, ValueError, RuntimeError):
                return False
            device = tensor.device if device is None else device
            frozen = is_written and isinstance(value, np.ndarray) and not value.flags.writeable
            if frozen or tensor.shape != shape or tensor.dtype != dtype or tensor.device != device:
                return False
            start = tensor.data_ptr()
            if any((is_written or written) and start < end and low < start + nbytes for low, end, written in spans):
                return False
            spans.append((start, start + nbytes, is_written))
            arguments[index] = tensor
        if device is None or device.dlpack_device_type() != self._kind:
            return False
        if len(self._tensors) < len(values):
            arguments = [
                _scalar(p, x) if p.shape is None else x for p, x in zip(self._parameters, arguments, strict=True)
            ]
        with on_torch_stream((self._kind, device.index)):
            self._function(*arguments)
        return True

    def _call_carefully(self, values: Sequence[Any]) -> None:
        arrays = {
            index: _checked(parameter, value)
            for index, (parameter, value) in enumerate(zip(self._parameters, values, strict=True))
            if parameter.shape is not None
        }
        kind = self._kind
        place = next((x.device for x in arrays.values() if x.device[0] == kind), (kind, self._device.index))
        device = tvm.device(*place)
        with on_torch_stream(place):
            copies = {
                index: array.copy_to(device, self._parameters[index].name)
                for index, array in arrays.items()
                if not array.fits(place) or (self._parameters[index].is_written and _is_aliased(index, arrays))
            }
            self._function(
                *(
                    tvm_ffi.from_dlpack(copies[i])
                    if i in copies
                    else arrays[i].view()
                    if i in arrays
                    else _scalar(p, x)
                    for i, (p, x) in enumerate(zip(self._parameters, values, strict=True))
                )
            )
            for index, copy in copies.items():
                if self._parameters[index].is_written:
                    arrays[index].fill_from(copy)


def _checked(parameter: Parameter, value: Any) -> Argument:
    array = Argument.of(value, parameter.name)
    if (array.shape, array.dtype) != (parameter.shape, parameter.dtype):
        needed, found = (
            f"{parameter.dtype} of shape {parameter.shape}",
            f"{array.dtype} of shape {array.shape}",
        )
        raise TunespaceError(f"{parameter.name} must be {needed}, not {found}")
    if parameter.is_written and array.is_read_only:
        raise TunespaceError(f"{parameter.name} is an output, and the array given for it is read-only")
    return array


def _scalar(parameter: Parameter, value: Any) -> int | float:
    value = value.item() if getattr(value, "shape", None) == () else value
    if not isinstance(value, Real) or not (ir.is_float(parameter.dtype) or float(value).is_integer()):
        raise TunespaceError(f"{parameter.name} must be a number of type {parameter.dtype}, not {value!r:.40}")
    return float(value) if ir.is_float(parameter.dtype) else int(value)  # type: ignore[call-overload]


def _is_aliased(index: int, arrays: dict[int, Argument]) -> bool:
    return any(arrays[index].overlaps(x) for i, x in arrays.items() if i != index)


def on_torch_stream(place: tuple[int, int]) -> AbstractContextManager[object]:
    torch = sys.modules.get("torch")
    if place[0] != _CUDA or torch is None or not torch.cuda.is_initialized():
        return nullcontext()
    return tvm_ffi.use_raw_stream(tvm.device(*place), torch.cuda.current_stream(place[1]).cuda_stream)
