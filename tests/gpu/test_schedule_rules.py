"""Values on a real GPU, for every family of the plugins that have schedule rules."""

import pytest

import tunespace as ts
from tests.support.candidates import drawn, kernel_of
from tests.support.cases import CASES
from tests.support.specs import reference_for
from tests.support.values import arguments_for, assert_matches
from tunespace.workloads import load_workload

SCHEDULE_RULES = ("simt_tiling", "cross_thread_reduce", "tensorcore_wmma")


def assert_candidates_match(space, workload, reference, count):
    families = set()
    for index, (family, lowered) in enumerate(drawn(space, workload, count)):
        arguments = arguments_for(workload)
        kernel_of(space, workload, family, lowered)(*arguments)
        assert_matches(reference, arguments, f"candidate {index}, of {family.name}")
        families.add(family.plugin)
    return families


@pytest.mark.parametrize("name", CASES)
def test_every_family_computes_the_case(gpu, name):
    case = CASES[name]
    space = ts.resolve(gpu.target, only=SCHEDULE_RULES)
    assert assert_candidates_match(space, load_workload(case.make()), case.reference, 3) >= set(case.families)


@pytest.mark.parametrize("shape", ["16x16x16", "32x8x16", "8x32x16"])
@pytest.mark.parametrize("types", ["f16-f32", "bf16-f32", "i8-i32"])
@pytest.mark.parametrize("layout", ["", ":ta=1:tb=1"])
def test_each_wmma_group_computes_both_layouts(gpu, shape, types, layout):
    spec = f"matmul:96x160x208:{types.replace('-', ':')}{layout}+bias"
    space = ts.resolve(gpu.target, only=["wmma-tiling", f"wmma-{types}-{shape}"])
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
