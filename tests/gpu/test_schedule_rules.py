"""Values on a real GPU, for every family of the plugins that have schedule rules."""

import random

import pytest

import tunespace as ts
from tests.support.candidates import assert_drawn_compute, assert_setting_computes
from tests.support.cases import CASES
from tests.support.specs import reference_for
from tunespace.search.kinds import bind_family
from tunespace.workloads.sources import load_workload

SCHEDULE_RULES = ("simt_tiling", "cross_thread_reduce", "tensorcore_wmma")


def assert_candidates_match(space, workload, reference, count):
    return {family.plugin for family in assert_drawn_compute(space, workload, reference, count)}


@pytest.mark.parametrize("name", CASES)
def test_every_family_computes_the_case(gpu, name):
    case = CASES[name]
    space = ts.resolve(gpu.target, only=SCHEDULE_RULES)
    assert assert_candidates_match(space, load_workload(case.make()), case.reference, 3) >= set(case.families)


@pytest.mark.parametrize("group", ["wmma-{}-16x16x16", "wmma-{}-32x8x16", "wmma-{}-8x32x16", "mma-{}"])
@pytest.mark.parametrize("types", ["f16-f32", "bf16-f32", "i8-i32"])
@pytest.mark.parametrize("layout", ["", ":ta=1:tb=1"])
def test_each_group_computes_both_layouts(gpu, group, types, layout):
    spec = f"matmul:96x160x208:{types.replace('-', ':')}{layout}+bias"
    space = ts.resolve(gpu.target, only=["wmma-tiling", group.format(types)])
    assert assert_candidates_match(space, load_workload(spec), reference_for(spec), 2) == {"tensorcore_wmma"}


@pytest.mark.parametrize(
    "spec",
    [
        "conv2d:2x14x14x64x48x3x3:f16+bias+relu",
        "batch_matmul:3x33x65x130:bf16+gelu",
        "matmul:5x7x3:f16",
        "dense:500x1000x776:f32+bias+gelu",
        "matmul:137x253x129:f32:ta=1+residual",
        "sum:1000x37:f32:axis=0",
        "rms_norm:33x1000:f16",
    ],
)
def test_ragged_specs(gpu, spec):
    space = ts.resolve(gpu.target, only=SCHEDULE_RULES)
    assert assert_candidates_match(space, load_workload(spec), reference_for(spec), 2)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "spec",
    [
        "dense:300x137x520:f16+bias+gelu",
        "matmul:2200x264x100:bf16:ta=1+residual",
        "matmul:72x520x8:f16:f16",
        "batch_matmul:3x136x77x328:f16:ta=1:tb=1",
        "dense:130x270x1040:i8+bias+relu",
        "conv2d:3x15x14x24x72x3x3:f16:stride=2+bias+relu",
    ],
)
def test_random_settings_of_the_mma_pipeline(gpu, spec, seed):
    space, workload = ts.resolve(gpu.target, only="mma-pipeline"), load_workload(spec)
    family = bind_family(space.families[0], workload.func)
    _, knobs = random.Random(f"{spec}/{seed}").choice(family.table.ranked)
    assert_setting_computes(space, workload, family, knobs, reference_for(spec))


@pytest.mark.parametrize("splits", [2, 8])
@pytest.mark.parametrize(
    "spec", ["softmax:5x20011:f32", "layer_norm:3x9000:f16", "gemv:7x40000:bf16", "sum:3x5000:i32"]
)
def test_a_cluster_shares_a_long_row(gpu, spec, splits):
    if gpu.target.sm < 90:
        pytest.skip("needs clusters")
    space, workload = ts.resolve(gpu.target, only="register-rows"), load_workload(spec)
    family = bind_family(space.families[0], workload.func)
    kinds = {x["hold"]: x for _, x in reversed(family.table.ranked) if x["cluster"] and x["splits"] == splits}
    assert kinds
    for knobs in kinds.values():
        assert_setting_computes(space, workload, family, knobs, reference_for(spec))
