"""ONNX's tensors, and a model whose large weights stay on disk until they are needed."""

import shutil
import tempfile
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import external_data_helper, helper, numpy_helper

from tunespace.importers.onnx.packed import FOUR_BIT_TYPES, FourBit, bytes_shape
from tunespace.kit import TunespaceError, ops, summary

_LARGE_BYTES = 1 << 16


def dtype_of(code: int) -> str:
    try:
        return str(helper.tensor_dtype_to_np_dtype(code).name).replace("object", "string")
    except KeyError:
        return "unknown"


def size_stated_by(dimension: Any) -> int | str | None:
    """The number or the name of one dimension of a type, or None if it has neither."""
    if dimension.HasField("dim_value") and dimension.dim_value >= 0:
        return int(dimension.dim_value)
    # Exporters write "?" or "None" for any dimension that has no name, so those do not say that two are equal.
    return None if dimension.dim_param.lower() in ("", "?", "none", "-1") else str(dimension.dim_param)


def tensor_value(tensor: Any) -> ops.Value:
    array = numpy_helper.to_array(tensor)
    return ops.weight("", array.shape, dtype_of(tensor.data_type), lambda: array)


def initializer_value(tensor: Any) -> ops.Value | FourBit:
    array = _stored_array(tensor)
    return _weight(tensor.name, tuple(tensor.dims), dtype_of(tensor.data_type), lambda: array)


def _stored_form(shape: tuple[int, ...], dtype: str) -> tuple[tuple[int, ...], str]:
    """The shape and the type of the array that holds a tensor. For 4-bit integers it is an array of bytes."""
    return (bytes_shape(shape), "uint8") if dtype in FOUR_BIT_TYPES else (shape, dtype)


def _stored_array(tensor: Any) -> ops.Array:
    if dtype_of(tensor.data_type) not in FOUR_BIT_TYPES:
        return np.asarray(numpy_helper.to_array(tensor))
    packed = np.frombuffer(tensor.raw_data, "uint8") if tensor.raw_data else np.array(tensor.int32_data).astype("uint8")
    return packed.reshape(bytes_shape(tuple(tensor.dims)))


def _weight(name: str, shape: tuple[int, ...], dtype: str, read: Callable[[], ops.Array]) -> ops.Value | FourBit:
    weight = ops.weight(name, *_stored_form(shape, dtype), read)
    return FourBit(weight, shape, dtype) if dtype in FOUR_BIT_TYPES else weight


@dataclass(frozen=True)
class OnDisk:
    path: Path
    offset: int
    shape: tuple[int, ...]
    code: int

    def read(self) -> ops.Array:
        shape, dtype = _stored_form(self.shape, dtype_of(self.code))
        return np.memmap(self.path, ops.numpy_dtype(dtype), "r", self.offset, shape)


@dataclass
class Skeleton:
    """A model in which each large weight has become an input."""

    model: Any
    weights: dict[str, OnDisk] = field(default_factory=dict)

    def weight_value(self, name: str) -> ops.Value | FourBit:
        # The value refers to the skeleton, whose scratch file goes when the skeleton does.
        stored = self.weights[name]
        return _weight(name, stored.shape, dtype_of(stored.code), lambda: self.weights[name].read())


def skeleton_of(given: Any) -> Skeleton:
    """Read a file, or take a ModelProto apart without changing it."""
    try:
        model = onnx.load(given, format="protobuf", load_external_data=False) if isinstance(given, Path) else given
        if not model.graph.output:
            raise ValueError("it holds no graph; export it again")
        return _without_large_weights(model, given.parent if isinstance(given, Path) else Path())
    except Exception as error:  # protobuf's, or onnx's own about a missing file of weights
        name = given if isinstance(given, Path) else "the ModelProto"
        raise TunespaceError(f"cannot read {name} as an ONNX model: {summary(error)}") from None


def _without_large_weights(model: Any, folder: Path) -> Skeleton:
    source = model.graph
    graph = helper.make_graph(source.node, source.name, source.input, source.output, value_info=source.value_info)
    graph.sparse_initializer.extend(source.sparse_initializer)
    versions = {"ir_version": max(model.ir_version, 4), "opset_imports": model.opset_import}
    skeleton = Skeleton(helper.make_model(graph, functions=model.functions, **versions))
    graph, listed = skeleton.model.graph, {each.name for each in source.input}
    scratch = Path(tempfile.mkdtemp(prefix="tunespace-"))
    weakref.finalize(skeleton, shutil.rmtree, scratch, ignore_errors=True)
    with (scratch / "weights").open("wb") as spill:
        for tensor in source.initializer:
            shape = tuple(tensor.dims)
            stored_shape, dtype = _stored_form(shape, dtype_of(tensor.data_type))
            size = prod(stored_shape) * ops.numpy_dtype(dtype).itemsize if dtype in ops.DTYPES else 0
            if size < _LARGE_BYTES:
                graph.initializer.append(tensor)
                continue
            if external_data_helper.uses_external_data(tensor):
                place = _external_place(tensor, folder, size)
            else:
                place = scratch / "weights", spill.seek(-spill.tell() % 64, 1)
                spill.write(_stored_array(tensor).view("uint8").data)
            skeleton.weights[tensor.name] = OnDisk(*place, shape, tensor.data_type)
            if tensor.name not in listed:
                graph.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, shape))
    external_data_helper.load_external_data_for_model(skeleton.model, str(folder))
    return skeleton


def _external_place(tensor: Any, folder: Path, size: int) -> tuple[Path, int]:
    info = external_data_helper.ExternalDataInfo(tensor)
    if Path(info.location).is_absolute() or ".." in Path(info.location).parts:
        raise ValueError(f"the weight {tensor.name} is in {info.location}, outside the model's folder")
    path, offset = (folder / info.location).absolute(), info.offset or 0
    if not path.is_file() or path.stat().st_size < offset + size:
        raise ValueError(f"its file of weights, {path}, is missing or cut short")
    return path, offset
