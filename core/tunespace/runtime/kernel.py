"""A compiled kernel that is safe to call on the caller's own arrays."""

import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from itertools import combinations
from numbers import Real
from typing import Any

import numpy as np
import tvm
import tvm_ffi

from tunespace.api import Backend, Binary, Target
from tunespace.errors import TunespaceError
from tunespace.kit import ir
from tunespace.runtime.arguments import ALIGNMENT, Argument
from tunespace.workloads.workload import Parameter

_CUDA = 2  # DLPack's device type


class Kernel:
    """Call it with the workload's parameters in order, outputs included.

    It takes NumPy arrays, torch tensors and anything DLPack. An argument that is misaligned, not contiguous, of
    the other byte order or on another device goes through a copy, and so does an output that overlaps another argument.
    On CUDA it runs on torch's current stream, and leaves the current device as it found it.
    """

    def __init__(self, binary: Binary, parameters: Sequence[Parameter], backend: Backend, target: Target) -> None:
        backend.prepare(target)
        self._function = binary.load()["main"]
        self._parameters = parameters
        self._device = backend.device(target)
        self._kind = int(self._device.dlpack_device_type())
        self._guarded_call = backend.guarded(self._call)
        tensors = {index: parameter for index, parameter in enumerate(parameters) if parameter.shape is not None}
        self._tensors = [(index, tensor.is_written) for index, tensor in tensors.items()]
        self._scalars = [index for index in range(len(parameters)) if index not in tensors]
        self._disjoint = [
            (i, j, first.nbytes, second.nbytes)
            for (i, first), (j, second) in combinations(tensors.items(), 2)
            if first.is_written or second.is_written
        ]
        """The pairs of tensors that must not overlap, with their sizes."""

    def __call__(self, *values: Any) -> None:
        if len(values) != len(self._parameters):
            names = ", ".join(parameter.name for parameter in self._parameters)
            raise TunespaceError(f"the kernel takes {len(self._parameters)} arguments ({names}), not {len(values)}")
        self._guarded_call(values)

    def _call(self, values: Sequence[Any]) -> None:
        if not self._call_directly(values):
            self._call_carefully(values)

    def _call_directly(self, values: Sequence[Any]) -> bool:
        """Make the usual call, in a few microseconds, or return False if an argument needs a closer look.

        The kernel's own entry code checks shapes, types, strides and devices before it does any work. It checks
        neither alignment nor overlap, so those are checked here.
        """
        arguments, starts, has_stream = list(values), {}, self._kind != _CUDA
        try:
            for index, is_written in self._tensors:
                value = values[index]
                if _brings_its_stream(value.__class__):
                    has_stream = True
                elif is_written and isinstance(value, np.ndarray) and not value.flags.writeable:
                    return False
                else:
                    value = arguments[index] = tvm_ffi.from_dlpack(value)
                start = starts[index] = value.data_ptr()
                if start % ALIGNMENT:
                    return False
        except (BufferError, TypeError, ValueError, RuntimeError):
            return False
        for i, j, first_bytes, second_bytes in self._disjoint:
            if -second_bytes < starts[j] - starts[i] < first_bytes:
                return False
        for index in self._scalars:
            arguments[index] = _scalar(self._parameters[index], values[index])
        try:
            if has_stream:
                self._function(*arguments)
            else:
                with on_torch_stream((int(value.device.dlpack_device_type()), value.device.index)):
                    self._function(*arguments)
        except (TypeError, ValueError):
            return False
        return True

    def _call_carefully(self, values: Sequence[Any]) -> None:
        """Name what is wrong with an argument, or else call with copies of those that cannot be used in place."""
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
            arguments = {index: _scalar(self._parameters[index], values[index]) for index in self._scalars}
            arguments |= {i: tvm_ffi.from_dlpack(copies[i]) if i in copies else arrays[i].view() for i in arrays}
            self._function(*(arguments[index] for index in range(len(values))))
            for index, copy in copies.items():
                if self._parameters[index].is_written:
                    arrays[index].fill_from(copy)


@cache
def _brings_its_stream(kind: type) -> bool:
    """Whether `kind` is a torch tensor that tvm-ffi converts in C, which also makes torch's current stream TVM's."""
    return issubclass(kind, getattr(sys.modules.get("torch"), "Tensor", ())) and hasattr(
        kind, "__dlpack_c_exchange_api__"
    )


def _checked(parameter: Parameter, value: Any) -> Argument:
    array = Argument.of(value, parameter.name)
    if (array.shape, array.dtype) != (parameter.shape, parameter.dtype):
        needed, found = (f"{tensor.dtype} of shape {tensor.shape}" for tensor in (parameter, array))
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
