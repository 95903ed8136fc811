"""Memory-bound functions, and how to check the streaming rules' kernels for them against TVM's own CPU build."""

import ml_dtypes
import numpy as np
import tvm
from tvm import tirx

import tunespace as ts
from tests.conftest import require_torch
from tests.support.values import arguments_for, widened
from tunespace.kit.streaming.rule import kernels_for
from tunespace.search.kinds import bind_family

torch = require_torch()
F = torch.nn.functional

RULES = ["vector-moves", "streamed-rows", "depthwise"]


class _Program(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def workloads_of(function, *shapes, dtype=torch.float16):
    """The kernels of a PyTorch function. A shape may be given with its own type, as (shape, type)."""
    inputs = [
        torch.zeros(s[0], dtype=s[1]) if s and isinstance(s[0], tuple) else torch.zeros(s, dtype=dtype) for s in shapes
    ]
    exported = torch.export.export(_Program(function), tuple(inputs))
    return [task.workload for task in ts.list_tasks(exported, ts.resolve("nvidia/nvidia-h100", only=RULES)).tasks]


def _rotary(q, cos, sin):
    first, second = q.chunk(2, -1)
    return q * cos + torch.cat([-second, first], -1) * sin


def _add_and_norm(x, residual, gain):
    return F.rms_norm(total := x + residual, gain.shape, gain), total


def _last_channels_group_norm(x):
    groups = x.reshape(*x.shape[:2], 8, -1).float()
    centred = groups - groups.mean((1, 3), keepdim=True)
    return F.silu((centred * centred.square().mean((1, 3), keepdim=True).rsqrt()).reshape(x.shape)).half()


def _last_channels_pool(x):
    return F.max_pool2d(x.permute(0, 3, 1, 2), 3, 2, 1).permute(0, 2, 3, 1).contiguous()


def _last_channels_depthwise(x, weight):
    return F.conv2d(x.permute(0, 3, 1, 2), weight, stride=2, padding=1, groups=24).permute(0, 2, 3, 1).contiguous()


PROGRAMS = {
    "transpose": (lambda x: (x * 2).permute(0, 2, 3, 1).contiguous(), (2, 24, 8, 9)),
    "ragged transpose": (lambda x: x.transpose(1, 2).contiguous(), (3, 37, 49)),
    "three channels": (lambda x: x.permute(0, 2, 3, 1).contiguous(), (2, 3, 12, 10)),
    "rotary": (_rotary, (2, 3, 5, 32), (5, 32), (5, 32)),
    "ragged broadcast": (lambda x, b, y: F.leaky_relu(x + b[:, None]) + y, (3, 5, 77), (5,), (3, 5, 77)),
    "misaligned join": (lambda x, y: torch.cat([x[:, 1:], y], 1), (7, 61), (7, 11)),
    "join of activations": (lambda *parts: torch.cat([F.silu(x) for x in parts], 1), (5, 16), (5, 8), (5, 27)),
    "pixel shuffle": (lambda x: F.pixel_shuffle(x, 2), (2, 8, 6, 16)),
    "pixel unshuffle": (lambda x: F.pixel_unshuffle(x, 3).permute(0, 2, 3, 1).contiguous(), (2, 5, 9, 33)),
    "resize by three": (lambda x: F.interpolate(x, scale_factor=3, mode="bilinear"), (3, 2, 5, 21)),
    "resize": (lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"), (2, 5, 6, 12)),
    "max pool": (lambda x: F.max_pool2d(x, 3, 2, 1), (2, 3, 14, 32)),
    "last channels pool": (_last_channels_pool, (2, 9, 9, 16)),
    "depthwise": (lambda x, w: F.hardswish(F.conv2d(x, w, padding=2, groups=6)), (2, 6, 9, 12), (6, 1, 5, 5)),
    "last channels depthwise": (_last_channels_depthwise, (2, 9, 7, 24), (24, 1, 3, 3)),
    "embed and norm": (lambda w, i: F.layer_norm(F.embedding(i, w), (264,)), (50, 264), ((3, 7), torch.int64)),
    "add and norm": (_add_and_norm, (5, 520), (5, 520), (520,)),
    "ragged softmax": (lambda x: x.softmax(-1), (9, 197)),
    "channel softmax": (lambda x: x.softmax(1), (2, 21, 6, 8)),
    "group norm": (lambda x, g: F.silu(F.group_norm(x, 2, g, g)), (2, 6, 16, 24), (6,)),
    "last channels group norm": (_last_channels_group_norm, (2, 150, 80)),
    "cross entropy": (F.cross_entropy, (3, 5027), ((3,), torch.int64)),
    "logsumexp": (lambda x: x.logsumexp(-1), (2, 9001)),
    "mean square": (lambda a, b: (a - b).square().mean(), (101, 203), (101, 203)),
    "column mean": (lambda x: x.mean(1), (2, 301, 40)),
    "column variance": (lambda x: (x.float() + 100).var(0), (1001, 12)),
    "norm and transpose": (lambda x: F.layer_norm(x, (24,)).transpose(1, 2).contiguous(), (2, 40, 24)),
    "argmax": (lambda x: x.argmax(-1), (5, 1003)),
    "running sum": (lambda x: x.cumsum(-1), (3, 5003)),
    "running sum of columns": (lambda x: x.cumsum(0), (300, 24)),
    "running maximum": (lambda x: x.cummax(-1).values, (5, 300)),
    "running logsumexp": (lambda x: x.float().logcumsumexp(-1), (2, 700)),
}


def family_for(workload, card="nvidia/nvidia-h100"):
    """The family of the one streaming rule that takes a workload."""
    families = [bind_family(family, workload.func) for family in ts.resolve(card, only=RULES).families]
    (family,) = [each for each in families if each.table.ranked] or [None]
    assert family, [verdict.reason + verdict.details for each in families for verdict in each.verdicts]
    return family


def settings_of(family, count, seed=0):
    """The first guess, and random others that differ in how they split and step through rows."""
    ranked = [knobs for _, knobs in family.table.ranked]
    shuffled = [ranked[n] for n in np.random.default_rng(seed).permutation(len(ranked))]
    kinds = {
        (knobs["split"][-3:].isalpha(), "of" in knobs["split"], knobs["split"] == "none", knobs["steps"][0]): knobs
        for knobs in shuffled
    }
    return [ranked[0], *kinds.values(), *shuffled][:count]


def kernels_of(family, knobs):
    return kernels_for(family._match, knobs, family.family.context.target)


def expected_for(workload, change=None):
    """Random arguments, and what they hold after TVM's plain build for the CPU has run on them."""
    arguments = arguments_for(workload)
    if change:
        change(arguments)
    arrays = [tvm.runtime.tensor(each) if isinstance(each, np.ndarray) else each for each in arguments]
    tirx.build(workload.func, "llvm")(*arrays)
    return arguments, [each.numpy() if hasattr(each, "numpy") else each for each in arrays]


def assert_same(got, expected, label):
    for mine, theirs in zip(got, expected, strict=True):
        if isinstance(theirs, np.ndarray) and theirs.dtype.kind in "iub":
            np.testing.assert_array_equal(mine, theirs, err_msg=label)
        elif isinstance(theirs, np.ndarray):
            tolerance = max(1e-4, 2 * float(ml_dtypes.finfo(theirs.dtype).eps))
            finite = widened(theirs)[np.isfinite(widened(theirs))]
            scale = np.sqrt(np.mean(np.square(finite))) if finite.size else 0
            np.testing.assert_allclose(widened(mine), widened(theirs), tolerance, tolerance * scale, err_msg=label)
