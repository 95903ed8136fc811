"""The few CUDA driver calls that TVM does not expose: device limits, graphs and events."""

import ctypes
import weakref
from collections.abc import Callable, Sequence
from ctypes import byref, c_float, c_int, c_ulonglong, c_void_p
from dataclasses import dataclass
from functools import cache

import tvm
import tvm_ffi

from tunespace.api import Declined

# CUdevice_attribute
_MULTIPROCESSORS, _L2_BYTES, _MAJOR, _MINOR, _SHARED_BYTES_OPT_IN = 16, 38, 75, 76, 97
_CAPTURE_RELAXED = 2


@dataclass(frozen=True)
class Card:
    name: str
    sm: int
    shared_bytes: int
    l2_bytes: int
    multiprocessors: int


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(function: str, *args: object) -> None:
    if status := getattr(_library(), function)(*args):
        name = ctypes.c_char_p()
        _library().cuGetErrorName(status, byref(name))
        raise RuntimeError(f"{function} failed with {(name.value or b'an unknown error').decode()}")


def _create(function: str, *args: object) -> c_void_p:
    handle = c_void_p()
    _call(function, byref(handle), *args)
    return handle


@cache
def first_card() -> Card | Declined:
    """The GPU that CUDA numbers 0, which `CUDA_VISIBLE_DEVICES` selects."""
    device, name = c_int(), ctypes.create_string_buffer(256)
    try:
        _call("cuInit", 0)
        _call("cuDeviceGet", byref(device), 0)
    except OSError:
        return Declined("no NVIDIA GPU: the driver (libcuda.so.1) is not installed")
    except RuntimeError as error:
        return Declined(f"no NVIDIA GPU: {error}")

    def attribute(which: int) -> int:
        value = c_int()
        _call("cuDeviceGetAttribute", byref(value), which, device)
        return value.value

    _call("cuDeviceGetName", name, len(name), device)
    sm = 10 * attribute(_MAJOR) + attribute(_MINOR)
    return Card(name.value.decode(), sm, *map(attribute, (_SHARED_BYTES_OPT_IN, _L2_BYTES, _MULTIPROCESSORS)))


@cache
def _stream_and_events() -> tuple[c_void_p, c_void_p, c_void_p]:
    return _create("cuStreamCreate", 0), _create("cuEventCreate", 0), _create("cuEventCreate", 0)


class Graph:
    """Calls captured once and replayed, so that no time on the host is counted."""

    def __init__(self, calls: Sequence[Callable[[], object]]) -> None:
        device = tvm.cuda(0)
        calls[0]()  # loads the module and takes its workspace, which a capture must not do
        device.sync()
        stream, graph = _stream_and_events()[0], c_void_p()
        _call("cuStreamBeginCapture_v2", stream, _CAPTURE_RELAXED)
        try:
            with tvm_ffi.use_raw_stream(device, stream.value):
                for call in calls:
                    call()
        finally:
            _call("cuStreamEndCapture", stream, byref(graph))
        self._calls = calls  # they own the module and the buffers that the graph points to
        self._graph = _create("cuGraphInstantiateWithFlags", graph, c_ulonglong(0))
        _call("cuGraphDestroy", graph)
        weakref.finalize(self, _library().cuGraphExecDestroy, self._graph)

    def __call__(self, repeats: int) -> float:
        stream, start, stop = _stream_and_events()
        _call("cuGraphLaunch", self._graph, stream)  # keeps the GPU busy while the timed replays are queued
        _call("cuEventRecord", start, stream)
        for _ in range(repeats):
            _call("cuGraphLaunch", self._graph, stream)
        _call("cuEventRecord", stop, stream)
        _call("cuEventSynchronize", stop)
        milliseconds = c_float()
        _call("cuEventElapsedTime", byref(milliseconds), start, stop)
        return milliseconds.value / 1e3 / (repeats * len(self._calls))
