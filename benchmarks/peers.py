"""Each workload spec as a user of PyTorch or NumPy would write it, and as stock TVM's dlight schedules it."""

import numpy as np
import torch
import torch.nn.functional as F
import tvm
from tvm.s_tir import dlight

_EPSILON = 1e-5
_STEPS = {
    "bias": lambda x, rest: x + rest.pop(0),
    "residual": lambda x, rest: x + rest.pop(0),
    "mul": lambda x, rest: x * rest.pop(0),
    "scale": lambda x, rest: x * rest.pop(0),
    "relu": lambda x, rest: F.relu(x),
    "gelu": lambda x, rest: F.gelu(x),
    "silu": lambda x, rest: F.silu(x),
}


def random_arguments(workload, device):
    """Inputs of order one, and outputs that nothing has written."""
    arguments = []
    for parameter in workload.parameters:
        dtype, shape = getattr(torch, parameter.dtype), parameter.shape
        if dtype.is_floating_point:
            values = torch.randn(shape, device=device)
            arguments.append((values.fill_(torch.nan) if parameter.is_written else values).to(dtype))
        else:
            low, high = max(torch.iinfo(dtype).min, -128), min(torch.iinfo(dtype).max, 255)
            arguments.append(torch.randint(low, high + 1, shape, device=device, dtype=dtype))
    return arguments


def for_torch(spec, inputs):
    """A convolution's operands as PyTorch prefers them. This is done once, outside the timing."""
    if not spec.operator.startswith("conv2d"):
        return list(inputs)
    x, weight, *rest = inputs
    if spec.operator == "conv2d_wgrad":
        return [x.permute(0, 3, 1, 2), weight.permute(0, 3, 1, 2), *rest]
    return [x.permute(0, 3, 1, 2), weight.permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last), *rest]


def torch_function(spec):
    """Takes what `for_torch` gives. It uses each library call that can absorb a step of the epilogue."""
    options, output = spec.options, getattr(torch, spec.types.output)
    one = torch.ones((), device="cuda" if torch.cuda.is_available() else "cpu")

    def product(a, b, steps, rest):
        a = a.mT if options.get("ta") else a
        b = b.mT if options.get("tb") or spec.operator in ("dense", "gemv") else b
        if a.dtype in (torch.int8, torch.uint8):
            return torch._int_mm(a, b)
        if a.dtype.itemsize == 1:
            scale = rest.pop(0).reshape(()) if steps[:1] == ["scale"] and steps.pop(0) else one
            return torch._scaled_mm(a, b, scale, one, out_dtype=output)
        if a.dim() == 2 and steps[:1] == ["bias"] and steps.pop(0):
            return torch.addmm(rest.pop(0), a, b)
        return a @ b

    def convolution(x, y, steps, rest):
        *_, c, k, r, s = spec.sizes
        stride, padding = options.get("stride", 1), options.get("pad", (r // 2, s // 2))
        if spec.operator == "conv2d_wgrad":
            return torch.nn.grad.conv2d_weight(x, (k, c, r, s), y, stride, padding).permute(2, 3, 1, 0)
        bias = rest.pop(0) if steps[:1] == ["bias"] and steps.pop(0) else None
        if spec.operator == "conv2d_transpose":
            return F.conv_transpose2d(x, y, bias, stride, padding, options.get("extra", 0)).permute(0, 2, 3, 1)
        return F.conv2d(x, y, bias, stride, padding).permute(0, 2, 3, 1)

    def function(x, *others):
        steps, rest = list(spec.epilogues), list(others)
        if spec.operator == "softmax":
            result = x.softmax(options.get("axis", 1))
        elif spec.operator == "transpose":
            result = x.T.contiguous()
        elif spec.operator == "sum":
            result = x.sum(options.get("axis", 1))
        elif spec.operator == "rms_norm":
            result = F.rms_norm(x, x.shape[1:], rest.pop(0), _EPSILON)
        elif spec.operator == "layer_norm":
            result = F.layer_norm(x, x.shape[1:], rest.pop(0), rest.pop(0), _EPSILON)
        elif spec.operator.startswith("conv2d"):
            result = convolution(x, rest.pop(0), steps, rest)
        else:
            result = product(x, rest.pop(0), steps, rest)
        for step in steps:
            result = _STEPS[step](result, rest)
        return result

    return function


def prepacked_function(spec, a, b):
    """oneDNN's dense layer on a CPU, with the weight `b` reordered once, outside the timing. It takes `a` alone.

    The 8-bit form returns its sums as float32, which takes as many bytes as int32.
    """
    weight = b if spec.operator == "dense" else b.T.contiguous()
    if a.dtype == torch.bfloat16:
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, len(a))
        return lambda a: torch.ops.mkldnn._linear_pointwise(a, packed, None, "none", [], "")
    packed, scale, zero = torch.ops.onednn.qlinear_prepack(weight, a.shape), torch.ones(1), torch.zeros(1).long()
    unscaled = (1.0, 0, packed, scale, zero, None, 1.0, 0, torch.float32, "none", [], "")
    return lambda a: torch.ops.onednn.qlinear_pointwise(a, *unscaled)


def can_prepack(spec):
    is_plain = spec.operator in ("dense", "matmul") and not spec.epilogues and not spec.options
    return is_plain and spec.types.b in ("bfloat16", "int8")


def numpy_function(spec):
    """OpenBLAS's share of the suite: float products with no epilogue. None for anything else."""
    plain = not spec.epilogues and not spec.options and spec.types.a in ("float32", "float64")
    if plain and spec.operator in ("matmul", "batch_matmul"):
        return np.matmul
    return (lambda a, b: a @ b.T) if plain and spec.operator in ("dense", "gemv") else None


def build_dlight(workload, space):
    """Runs in a worker. dlight reads `sm_90a` as no version and drops tensor cores, so it is told `sm_90`."""
    target = space.target.tvm
    rules = dlight.gpu.Matmul(), dlight.gpu.GEMV(), dlight.gpu.Reduction(), dlight.gpu.GeneralReduction()
    with tvm.target.Target({**target.export(), "arch": target.arch.removesuffix("a")}):
        mod = dlight.ApplyDefaultSchedule(*rules, dlight.gpu.Fallback())(workload.mod)
    return space.backend.package(tvm.tirx.build(mod, target), space.target)
