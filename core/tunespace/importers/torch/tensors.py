"""PyTorch's tensors as arrays, and back."""

from typing import Any

import numpy as np
import torch

from tunespace.kit import ops


def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def as_array(tensor: Any) -> ops.Array:
    """A tensor's contents. One on the CPU is not copied."""
    tensor = tensor.detach().cpu().resolve_neg()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(ops.numpy_dtype("bfloat16"))
    return tensor.numpy()


def as_tensor(array: ops.Array, device: Any) -> Any:
    is_bfloat = array.dtype.name == "bfloat16"
    tensor = torch.from_numpy(np.array(array.view("int16") if is_bfloat else array, order="C"))
    return (tensor.view(torch.bfloat16) if is_bfloat else tensor).to(device)


def has_data(tensor: Any) -> bool:
    is_dense = isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided and not tensor.is_nested
    return is_dense and not tensor.is_meta and type(tensor) in (torch.Tensor, torch.nn.Parameter)


def place_of(tensor: Any) -> tuple[Any, ...]:
    """A key that is equal for tensors that are the very same elements in memory."""
    return tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def weight_value(name: str, tensor: Any) -> ops.Value:
    if not has_data(tensor):
        raise ops.CannotConvert("it is no dense tensor with data", "export the module with its real, dense weights")
    return ops.weight(name, tuple(tensor.shape), dtype_name(tensor.dtype), lambda: as_array(tensor))
