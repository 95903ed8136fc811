"""An exported model, called with NumPy arrays or torch tensors."""

import json
import sys
import tempfile
import threading
import uuid
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi
from tvm import relax

from tunespace.api import Backend, Declined
from tunespace.errors import TunespaceError, summary, unknown
from tunespace.runtime.arguments import Argument
from tunespace.runtime.kernel import on_torch_stream
from tunespace.space.registry import installed
from tunespace.space.targets import backend_for, recorded_target

MANIFEST_FORMAT = 1
"""The version of the description that a library gives of itself, as JSON, from its function `tunespace_manifest`."""

_KEPT_REPLAYS = 8  # each holds the memory of one run


@dataclass(frozen=True)
class _Replay:
    inputs: list[Any]
    outputs: list[Any]
    launch: Callable[[], None]


class LoadedModel:
    """Call it with the model's inputs, in order or by name. It returns one array, or a tuple of them.

    Results are torch tensors if any input is one, on that input's device, and NumPy arrays otherwise. They belong to
    the caller. On CUDA it runs on torch's current stream, and replays a graph once it has seen the same shapes twice.
    """

    inputs: tuple[str, ...]
    """The names of the inputs, in order."""
    outputs: tuple[str, ...]
    """The names of the outputs, in order. A model from a Relax module has none."""

    def __init__(self, path: Path, device_index: int = 0, backend: Backend | None = None, home: Any = None) -> None:
        """`home` is a torch device for the results of a call that has no torch tensor among its inputs."""
        self._home = home
        module, self._manifest = open_library(path)
        if self._manifest["inputs"] is None:
            raise TunespaceError(
                f"{path} has no `main` that takes only tensors and returns its results, as a model's does; "
                "load it with tvm.runtime.load_module"
            )
        self.inputs = tuple(entry["name"] for entry in self._manifest["inputs"])
        self.outputs = tuple(self._manifest["outputs"])
        target = recorded_target(self._manifest["target"], installed())
        self._backend = backend = backend or backend_for(target, installed())
        if isinstance(device := backend.loads_here(target), Declined):
            raise TunespaceError(
                f"cannot run {path} here, since it is for {self._manifest['target']['name']}: {device.reason}"
            )
        backend.prepare(target)
        self._place = int(backend.device(target).dlpack_device_type()), device_index
        self._device = tvm.runtime.Device(*self._place)
        self._machine = backend.guarded(relax.VirtualMachine)(module, self._device)
        self._main, self._guarded_run = self._machine["main"], backend.guarded(self._run)
        self._lock = threading.Lock()  # a virtual machine runs one call at a time
        self._can_replay = not self._manifest["reads_back"] and not target.is_cpu
        self._replays: OrderedDict[Hashable, _Replay | None] = OrderedDict()

    def __call__(self, *in_order: Any, **by_name: Any) -> Any:
        arguments = self._arguments(in_order, by_name)
        torch = sys.modules.get("torch")
        home = next((each.value.device for each in arguments if torch and torch.is_tensor(each.value)), self._home)
        try:
            with self._lock:
                results = self._guarded_run(arguments, home)
        except (ValueError, IndexError, RuntimeError) as error:
            raise TunespaceError(f"the model stopped: {summary(error)}") from None
        return results[0] if len(results) == 1 else tuple(results)

    def _arguments(self, in_order: Sequence[Any], by_name: dict[str, Any]) -> list[Argument]:
        given = dict(zip(self.inputs, in_order, strict=False))
        for name in by_name:
            if name not in self.inputs:
                raise unknown("input", name, self.inputs)
        if len(in_order) + len(by_name) != len(self.inputs) or given.keys() & by_name.keys():
            raise TunespaceError(f"the model takes each of these inputs once: {', '.join(self.inputs) or 'none'}")
        given, sizes, arguments = given | by_name, dict[str, int](), []
        for entry in self._manifest["inputs"]:
            name, extents = entry["name"], entry["shape"]
            arguments.append(array := Argument.of(given[name], name))
            pairs = list(zip(extents, array.shape, strict=False))
            wanted = [sizes.setdefault(extent, n) if isinstance(extent, str) else extent for extent, n in pairs]
            fits = len(extents) == len(array.shape) and all(
                a in (None, b) for a, b in zip(wanted, array.shape, strict=True)
            )
            if array.dtype != entry["dtype"] or not fits:
                shape = ", ".join(f"{n}={sizes[n]}" if n in sizes else "?" if n is None else str(n) for n in extents)
                raise TunespaceError(
                    f"{name} must be {entry['dtype']} of shape ({shape}), not {array.dtype} of shape {array.shape}"
                )
        return arguments

    def _run(self, arguments: Sequence[Argument], home: Any) -> list[Any]:
        """`home` is the torch device that the results go to, or None for NumPy."""
        with on_torch_stream(self._place):
            if (replay := self._replay_for(arguments)) is None:
                views = [each.view() if each.fits(self._place) else self._copy(each) for each in arguments]
                results = _flat(self._main(*views))
            else:
                for argument, buffer in zip(arguments, replay.inputs, strict=True):
                    argument.copy_into(buffer)
                replay.launch()
                results = replay.outputs
            if home is None:
                self._device.sync(tvm_ffi.get_raw_stream(self._device))
                return [result.numpy() for result in results]
            # A Relax module may return one of its constants or inputs, and a replay always returns the same memory.
            is_shared = replay is not None or not self.outputs
            return [sys.modules["torch"].from_dlpack(result).to(home, copy=is_shared) for result in results]

    def _copy(self, argument: Argument) -> Any:
        return tvm_ffi.from_dlpack(argument.copy_to(self._device, "an input"))

    def _replay_for(self, arguments: Sequence[Argument]) -> _Replay | None:
        if not self._can_replay or self._backend.is_capturing(self._device):
            return None
        key = tvm_ffi.get_raw_stream(self._device), *(argument.shape for argument in arguments)
        if key not in self._replays:
            self._replays[key] = None
        elif self._replays[key] is None:
            inputs = [tvm.runtime.empty(each.shape, each.dtype, self._device) for each in arguments]
            outputs: list[Any] = []
            launch = self._backend.capture(lambda: outputs.extend(_flat(self._main(*inputs))), self._device)
            self._can_replay = launch is not None
            self._replays[key] = _Replay(inputs, outputs, launch) if launch else None
        self._replays.move_to_end(key)
        if len(self._replays) > _KEPT_REPLAYS and self._replays.popitem(last=False)[1] is not None:
            self._device.sync(key[0])
        return self._replays[key]


def _flat(result: Any) -> list[Any]:
    return [result] if hasattr(result, "__dlpack__") else [tensor for part in result for tensor in _flat(part)]


def open_library(path: Path) -> tuple[Any, dict[str, Any]]:
    """The library that is at `path` now, and its description."""
    if not path.is_file():
        raise TunespaceError(f"cannot load {path}: there is no such file; check the path")
    try:
        with tempfile.TemporaryDirectory(prefix="tunespace-") as folder:
            # The dynamic loader would hand back whatever it once loaded under the same name.
            (link := Path(folder, f"{uuid.uuid4().hex}.so")).symlink_to(path.resolve())
            module = tvm_ffi.load_module(link)
        manifest = None
        with suppress(AttributeError):
            manifest = json.loads(module.get_function("tunespace_manifest", query_imports=True)())
        if manifest is None or manifest["format"] > MANIFEST_FORMAT:
            raise ValueError("it was not exported by this version of tunespace; export the model again")
        module.get_function("tunespace_require_weights", query_imports=True)()
    except (RuntimeError, ValueError) as error:
        raise TunespaceError(f"cannot load {path}: {summary(error).replace(str(link), path.name)}") from None
    return module, manifest


def load(path: str | Path, *, device: int = 0) -> LoadedModel:
    """Load a library that `export` wrote. `device` is the number of the GPU, if the library is for one."""
    return LoadedModel(Path(path).expanduser(), device)
