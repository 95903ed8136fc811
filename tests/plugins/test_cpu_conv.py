"""The CPU's direct convolutions and sliding windows, against NumPy."""

import random
from dataclasses import replace

import pytest
from tvm import te
from tvm.s_tir.meta_schedule.testing import te_workload

import tunespace as ts
from tests.support.breadth import some_in_ci
from tests.support.candidates import assert_computes
from tests.support.convolutions import Convolution, random_convolution
from tests.support.specs import reference_for
from tunespace.api import KernelRule
from tunespace.search.kinds import bind_family
from tunespace.workloads.sources import load_workload

# Tasks this small cut even these tensors into several, with ragged ends.
OPTIONS = {"cpu-conv": {"pixels": [5, 20, 200], "steps": [8, 2048]}, "cpu-windows": {"elements": [64, 700, 8192]}}


def assert_some_settings_compute(rule, source, reference, seed, cpu="host"):
    space, workload = ts.resolve(f"{cpu} -num-cores 3", only=rule, options={rule: OPTIONS[rule]}), load_workload(source)
    bound = bind_family(space.families[0], workload.func)
    assert bound.size, bound.verdicts[0].reason
    for index in {0, random.Random(seed).randrange(bound.size)}:
        recipe = bound.draw(0, index).recipe
        assert_computes(space, workload, bound.family, bound.lower(recipe), reference, recipe)


@pytest.mark.parametrize("seed", some_in_ci(range(100), every=34, first=1))
def test_convolutions_of_every_kind_and_layout(seed):
    convolution = random_convolution(seed)
    if seed % 4:
        convolution = replace(convolution, dtype="float32")
    if convolution.spacing ** len(convolution.sizes) > 16:  # the rule declines so many phases
        convolution = replace(convolution, spacing=2)
    if max(convolution.taps) == 1 and not convolution.padding:  # the rule leaves a plain product to cpu-gemm
        convolution = replace(convolution, weight="constant")
    cpu = "llvm -mcpu=x86-64" if seed % 5 == 4 else "host"
    assert_some_settings_compute("cpu-conv", convolution.func(), convolution.reference, seed, cpu)


@pytest.mark.parametrize("seed", some_in_ci(range(40), every=20))
def test_depthwise_convolutions_of_every_kind_and_layout(seed):
    channels = random.Random(seed).choice([3, 16, 37])
    changes = {"channels": channels, "groups": channels, "outputs": channels * (1 + seed % 2), "spacing": 1}
    convolution = replace(random_convolution(seed), **changes, dtype="float32", padding=2, dilation=1)
    convolution = replace(convolution, taps=tuple(max(2, taps) for taps in convolution.taps))
    assert_some_settings_compute("cpu-windows", convolution.func(), convolution.reference, seed)


@pytest.mark.parametrize("seed", some_in_ci(range(4), every=4))
@pytest.mark.parametrize(
    "spec",
    [
        "conv2d_transpose:2x5x4x16x9x3x2:f32:stride=2:pad=1:extra=1+bias",
        "conv2d_wgrad:3x9x8x12x19x3x2:f32:stride=2:pad=1",
    ],
)
def test_both_gradients(spec, seed):
    assert_some_settings_compute("cpu-conv", spec, reference_for(spec), seed)


def test_a_transposed_convolution_multiplies_no_inserted_zero():
    convolution = Convolution(1, (8, 8), 16, 16, (4, 4), padding=2, spacing=2, dtype="float32")
    (family,) = ts.resolve(only="cpu-conv").families
    phases = family.anchor.match(load_workload(convolution.func()).func, family.context).phases
    assert [sorted(axis.extent for axis in phase.steps) for phase in phases] == [[2, 2, 16]] * 4


@pytest.mark.parametrize("name", [name for name in te_workload.CONFIGS if name != "C2D_WIN_NHWC"])  # TVM cannot make it
def test_each_of_tvms_own_workloads_has_a_kernel_rule(name):
    func = load_workload(te_workload.create_te_workload(name, 0)).func
    families = (family for family in ts.resolve().families if isinstance(family.anchor, KernelRule))
    assert any(bind_family(family, func).size for family in families)


@pytest.mark.parametrize("rule", ["cpu-conv", "cpu-fused", "cpu-windows"])
def test_a_tensor_too_large_for_32_bit_offsets_is_declined(rule):
    workload = load_workload(te.create_prim_func(te_workload.conv1d_nlc(1, 1 << 29, 2, 2, 3, 1, 1)))
    (verdict,) = bind_family(ts.resolve(only=rule).families[0], workload.func).verdicts
    assert "1073741824 elements or more" in verdict.reason
