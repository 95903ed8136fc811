"""The CPU's kernel rules for nests and direct convolutions, against the function run as it is written."""

import random

import numpy as np
import pytest
import tvm
from ml_dtypes import bfloat16
from tvm import te, topi
from tvm.s_tir.meta_schedule.testing import te_workload

import tunespace as ts
from tests.conftest import require_torch
from tests.support.breadth import some_in_ci
from tests.support.candidates import drawn, kernel_of
from tests.support.random_streams import random_workload
from tunespace.api import Lowered
from tunespace.graph.fallback import default_schedule
from tunespace.graph.sources import load_model
from tunespace.measure.inputs import make_inputs
from tunespace.measure.preparing import prepare
from tunespace.search.kinds import bind_family
from tunespace.workloads.sources import load_workload

torch = require_torch()
F, nn = torch.nn.functional, torch.nn

RULES = ["cpu-fused", "cpu-windows", "cpu-scan", "cpu-conv"]
# Tasks this small cut even these tensors into several, with ragged ends.
OPTIONS = {
    "cpu-fused": {"elements": [64, 700, 8192]},
    "cpu-windows": {"elements": [64, 700, 8192]},
    "cpu-conv": {"pixels": [5, 20, 200], "steps": [8, 2048]},
}


def results_of(space, workload, lowered):
    inputs = make_inputs(workload, "normal")
    arguments = [tvm.runtime.tensor(x) if isinstance(x, np.ndarray) else x for x in inputs]
    for each in lowered.preparations:
        arguments[each.position] = tvm.runtime.tensor(prepare(each, [inputs[source] for source in each.sources]))
    space.backend.compile(lowered, space.context)["main"](*arguments)
    return [x.numpy().astype("f8") for x, each in zip(arguments, workload.parameters, strict=True) if each.is_written]


def assert_agrees(workload, settings=2, cpu="host", seed=0):
    """Compare the first setting of each rule, and some random ones. Returns the rules that took the function."""
    space, rules = ts.resolve(f"{cpu} -num-cores 3", only=RULES, options=OPTIONS), set()
    want, rng = results_of(space, workload, Lowered(workload.mod)), random.Random(seed)
    tolerance = 3e-2 if any("float16" in each.dtype for each in workload.parameters) else 1e-4
    for bound in (bind_family(family, workload.func) for family in space.families):
        assert not [verdict.reason for verdict in bound.verdicts if verdict.is_fault]
        for index in [0, *rng.sample(range(bound.size), min(bound.size, settings - 1))][: bound.size]:
            recipe = bound.draw(0, index).recipe
            for got, expected in zip(results_of(space, workload, bound.lower(recipe)), want, strict=True):
                scale = np.abs(np.nan_to_num(expected, posinf=0, neginf=0)).mean()
                np.testing.assert_allclose(got, expected, tolerance, tolerance * scale, err_msg=recipe)
            rules.add(bound.family.anchor.name)
    return rules


class Program(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def last(x):
    return x.movedim(1, -1)


def first(x):
    return x.movedim(-1, 1)


def channels_last(layer):
    return nn.Sequential(Program(first), layer, Program(last))


PROGRAMS = {
    "transpose": (lambda x, y: x.mT * 2 + y, (3, 37, 21), (3, 21, 37)),
    "depthwise": (nn.Sequential(nn.Conv2d(5, 5, 5, padding=2, groups=5), nn.Hardswish()), (2, 5, 14, 19)),
    "concatenation": (lambda x, y: torch.cat([x[:, 1:].exp(), y, x[:, ::2]], 1), (5, 301), (5, 7)),
    "grouped": (nn.Sequential(nn.Conv2d(24, 40, 3, padding=1, groups=2), nn.ReLU()), (2, 24, 9, 11)),
    "several outputs": (lambda x, y: (F.rms_norm(x + y, (75,)), x + y), (23, 75), (23, 75)),
    "transposed": (nn.ConvTranspose2d(9, 5, 3, 2, 1, 1), (2, 9, 5, 6)),
    "one value": (lambda x, y: (x - y).square().mean(), (100_003,), (100_003,)),
    "pool": (nn.MaxPool2d(3, 2, 1), (2, 3, 21, 37)),
    "running sum": (lambda x: x.cumsum(-1), (37, 150)),
    "running maximum": (lambda x: x.cummax(1)[0], (3, 21, 19)),
    "running logarithm": (lambda x: x.logcumsumexp(0), (70, 5)),
    "nearest": (nn.Upsample(scale_factor=1.7), (2, 3, 9, 31)),
    "long concatenation": (lambda x, y: torch.cat([x, y.tanh()]), (3001,), (2002,)),
    "outer concatenation": (lambda x, y: torch.cat([x.sigmoid(), y]), (5, 33), (4, 33)),
    "flip and pad": (lambda x: F.pad(x.flip(-1), (2, 3, 1, 0)), (4, 9, 40)),
    "triangle": (lambda x: x.tril().softmax(-1), (37, 37)),
    "interleaved": (lambda x: torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2), (7, 66)),
    "pixel shuffle": (nn.PixelShuffle(2), (2, 8, 5, 18)),
    "bilinear": (nn.Upsample(scale_factor=2, mode="bilinear"), (2, 3, 9, 11)),
    "truths": (lambda x: (x > 0, (x * 9).to(torch.int8).mT, x.argmax(0), (x > 0).any(1)), (35, 41)),
    "channel softmax": (nn.Softmax(1), (2, 21, 9, 23)),
    "columns": (lambda x: (x.sum(0), x.amax(0), x - x.mean(0)), (301, 333)),
    "group norm": (nn.Sequential(nn.GroupNorm(4, 12), nn.SiLU()), (3, 12, 7, 9)),
    "short rows": (lambda x: x.log_softmax(-1), (1001, 3)),
    "few long rows": (lambda x: x.softmax(-1), (2, 70_001)),
    "average pool": (channels_last(nn.AvgPool2d(3, 1, 1, count_include_pad=False)), (2, 10, 9, 35)),
    "dilated depthwise": (channels_last(nn.Conv2d(20, 40, 3, 1, 2, 2, groups=20)), (1, 12, 9, 20)),
    "strided depthwise": (channels_last(nn.Conv2d(37, 37, 3, 2, 1, groups=37)), (2, 16, 15, 37)),
    "audio": (nn.Sequential(nn.Conv1d(16, 19, 3, 2, 1), nn.GELU()), (2, 16, 301)),
    "volume": (nn.Conv3d(3, 17, (2, 3, 3), (1, 2, 1), 1), (1, 3, 4, 9, 7)),
    "stem": (nn.Conv2d(3, 70, 7, 2, 3), (1, 3, 20, 37)),
    "pointwise": (channels_last(nn.Conv2d(32, 50, 1, 2)), (2, 9, 13, 32)),
    "dilated": (channels_last(nn.Conv2d(16, 8, 3, 2, 3, 3)), (1, 13, 13, 16)),
    "dense": (nn.Sequential(nn.Linear(48, 131), nn.Mish()), (3, 17, 48)),
}


def tasks_of(name, dtype=torch.float32):
    function, *shapes = PROGRAMS[name]
    module = (function if isinstance(function, nn.Module) else Program(function)).eval().to(dtype)
    program = torch.export.export(module, tuple(torch.randn(shape, dtype=dtype) for shape in shapes))
    return [variant.workload for each in load_model(program, ts.resolve()).functions for variant in each.variants]


@pytest.mark.parametrize("name", some_in_ci(PROGRAMS, every=8))
def test_each_task_of_a_program_has_a_rule_that_computes_it(name):
    for workload in tasks_of(name):
        assert assert_agrees(workload), workload.name


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("name", [name for name in PROGRAMS if not name.startswith("running")])
@pytest.mark.parametrize(
    ("dtype", "cpu"), [("bfloat16", "host"), ("float16", "host"), ("float64", "llvm -mcpu=x86-64")]
)
def test_other_types_and_narrower_vectors(name, dtype, cpu):
    for workload in tasks_of(name, getattr(torch, dtype)):
        assert assert_agrees(workload, 1, cpu), workload.name


SMALL_WORKLOADS = {
    "C1D": (1, 37, 16, 24, 3, 2, 1),
    "C2D": (1, 19, 19, 3, 20, 7, 2, 3),
    "C3D": (1, 4, 9, 9, 3, 16, 3, 2, 1),
    "DEP": (1, 13, 13, 24, 3, 1, 1),
    "DIL": (1, 19, 19, 3, 16, 3, 2, 3, 2),
    "GRP": (1, 9, 9, 16, 32, 3, 2, 1, 1, 4),
    "T2D": (1, 4, 4, 16, 24, 4, 2, 1),
    "CAP": (1, 6, 6, 8, 8, 3, 2, 1),
    "NRM": (1, 37, 51),
    "SFM": (19, 53),
    "CBR": (1, 19, 19, 3, 16, 7, 2, 3),
}


@pytest.mark.parametrize("name", some_in_ci(SMALL_WORKLOADS, every=11, first=7))
def test_tvms_own_workloads_are_computed(name):
    make, _ = te_workload.CONFIGS[name]
    assert assert_agrees(load_workload(te.create_prim_func(make(*SMALL_WORKLOADS[name]))))


@pytest.mark.parametrize("seed", some_in_ci(range(200), every=40))
def test_random_views_windows_and_reductions(seed):
    assert assert_agrees(random_workload(seed), seed=seed)


def test_gathers_of_near_and_far_elements_up_to_the_tensors_end():
    x, at = te.placeholder((3, 70), "float32"), te.placeholder((64,), "int32")
    out = te.compute((3, 64), lambda i, j: x[i, at[j]])
    space, workload = ts.resolve(only="cpu-fused"), load_workload(te.create_prim_func([x, at, out]))
    ((family, lowered),) = drawn(space, workload, 1)
    values, got = np.arange(210, dtype="f4").reshape(3, 70), np.zeros((3, 64), "f4")
    kernel, lanes = kernel_of(space, workload, family, lowered), np.arange(64, dtype="int32")
    for order in (lanes // 2 + 38, lanes, lanes * 17 // 16, 69 - lanes, lanes * 37 % 70):
        kernel(values, order, got)
        np.testing.assert_array_equal(got, values[:, order])


def test_a_block_that_reads_other_rows_is_not_run_in_their_task():
    x = te.placeholder((64, 300), "float32")
    k = te.reduce_axis((0, 300))
    sums = te.compute((64,), lambda i: te.sum(x[i, k], axis=k), "sums")
    out = te.compute((64, 300), lambda i, j: x[i, j] * sums[i] + sums[63 - i], "out")
    assert assert_agrees(load_workload(te.create_prim_func([x, out])), 4) == {"cpu-fused"}


@pytest.mark.parametrize("filling", [0, -1.3, -np.inf])
def test_a_bfloat16_constant_fills_whole_vectors(filling):
    x = te.placeholder((3, 40), "bfloat16")
    padded = topi.nn.pad(x, [1, 2], [0, 35], tvm.tirx.const(filling, "bfloat16"))
    space, workload = ts.resolve(only="cpu-fused"), load_workload(te.create_prim_func([x, padded]))
    ((family, lowered),) = drawn(space, workload, 1)
    values, got = np.arange(120).reshape(3, 40).astype(bfloat16), np.ones((4, 77), bfloat16)
    kernel_of(space, workload, family, lowered)(values, got)
    np.testing.assert_array_equal(got, np.pad(values, [(1, 0), (2, 35)], constant_values=filling))


@pytest.mark.parametrize("scale", [1, 3])
def test_a_bfloat16_is_spread_along_a_row(scale):
    x = te.placeholder((50,), "bfloat16")
    out = te.compute((50, 77), lambda i, _: x[i] if scale == 1 else x[i] * tvm.tirx.const(scale, "bfloat16"))
    space, workload = ts.resolve(), load_workload(te.create_prim_func([x, out]))
    values, families = np.arange(50).astype(bfloat16), set()
    for family, lowered in drawn(space, workload, 1):
        kernel_of(space, workload, family, lowered)(values, got := np.zeros((50, 77), bfloat16))
        np.testing.assert_array_equal(got.astype("f4"), np.arange(50)[:, None].repeat(77, 1) * scale, family.name)
        families.add(family.name)
    assert "cpu_tiling/fused" in families


def test_every_family_takes_64_bit_indices_into_a_tensor_with_32_bit_axes():
    x, at = te.placeholder((5,), "float32"), te.placeholder((9,), "int64")
    padded = topi.nn.pad(x, [2])
    out = te.compute((9,), lambda i: padded[te.min(at[i] % 32, 8)] + 1)
    space, workload = ts.resolve(), load_workload(te.create_prim_func([x, at, out]))
    values, places = np.arange(1, 6, dtype="f4"), np.arange(9)[::-1].copy()
    by_default = space.families[0], Lowered(tvm.IRModule({"main": default_schedule(workload.func, space.target)}))
    for family, lowered in [by_default, *drawn(space, workload, 1)]:
        kernel_of(space, workload, family, lowered)(values, places, got := np.zeros(9, "f4"))
        np.testing.assert_array_equal(got, np.pad(values, 2)[places] + 1, err_msg=family.name)
