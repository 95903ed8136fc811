import random
import re

import pytest

import tunespace as ts
from tests.support.breadth import some_in_ci
from tests.support.candidates import assert_computes, assert_drawn_compute, drawn
from tests.support.cases import CASES
from tests.support.specs import reference_for
from tunespace.search.kinds import bind_family
from tunespace.workloads.sources import load_workload


def assert_candidates_match(workload, reference):
    space = ts.resolve("host", options={"unroll": {"steps": [0, 16, 64]}})  # LLVM takes half a minute on 256 halves
    families = assert_drawn_compute(space, workload, reference, 3)
    assert "cpu_tiling/loops" in {family.name for family in families}


@pytest.mark.parametrize("name", some_in_ci(CASES, every=2))
def test_every_family_computes_the_case(name):
    assert_candidates_match(load_workload(CASES[name].make()), CASES[name].reference)


@pytest.mark.parametrize(
    "spec",
    [
        "matmul:64x80x32:f32",  # some register tiles pad N: the edge must stay guarded
        "batch_matmul:3x7x19x5:f32:ta=1:tb=1+bias+gelu+residual",
        "dense:1x1x1:f32",
        "gemv:37x101:bf16+silu+mul",
        "dense:24x40x64:e4m3+scale",
        "conv2d_transpose:2x5x4x6x9x3x2:f32:stride=2:pad=1:extra=1+bias",
        "conv2d_wgrad:3x9x8x3x9x3x2:f32:stride=2:pad=1",
        "sum:101x37:i8:axis=0",
        "rms_norm:5x131:f16",
    ],
)
def test_every_family_computes_the_spec(spec):
    assert_candidates_match(load_workload(spec), reference_for(spec))


@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        ("llvm -mtriple=x86_64-linux-gnu -mcpu=skylake-avx512", r"vfmadd\w+ps\s.*%zmm"),
        ("llvm -mtriple=x86_64-linux-gnu -mcpu=haswell", r"vfmadd\w+ps\s.*%ymm"),
        ("llvm -mtriple=aarch64-linux-gnu -mcpu=neoverse-n1", r"fmla\s+v\d+\.4s"),
    ],
)
@pytest.mark.parametrize("rule", ["cpu-microkernel", "cpu-gemm"])
def test_vectors_are_as_wide_as_the_target_has(target, instruction, rule):
    space = ts.resolve(target, only=rule)
    ((_, lowered),) = drawn(space, load_workload("matmul:96x192x64:f32"), 1)
    assembly = space.backend.generate(lowered, space.target.tvm).inspect_source("asm")
    assert len(re.findall(instruction, assembly)) >= 8


def random_spec(rng):
    def sizes(*most):
        return "x".join(str(rng.randint(1, x)) for x in most)

    dtype, steps = rng.choice(["f32", "f32", "f32", "f64", "f16", "bf16"]), ["bias", "relu", "gelu", "residual", "silu"]
    side = rng.choice([1, 3])
    head = rng.choice(
        [
            f"matmul:{sizes(40, 90)}x{rng.choice([7, 64, 260])}:{dtype}:ta={rng.randint(0, 1)}:tb={rng.randint(0, 1)}",
            f"dense:{sizes(4, 70, 150)}:{dtype}",
            f"batch_matmul:{sizes(3, 20, 50, 30)}:{dtype}:tb={rng.randint(0, 1)}",
            f"conv2d:{sizes(2, 9, 9, 48, 40)}x{side}x{side}:{dtype}:stride={rng.randint(1, 2)}",
            f"{rng.choice(['sum', 'softmax'])}:{sizes(20, 70)}:{dtype}:axis={rng.randint(0, 1)}",
            f"{rng.choice(['rms_norm', 'layer_norm'])}:{sizes(9, 70)}:{dtype}",
        ]
    )
    return "+".join([head, *rng.sample(steps, rng.randint(0, 2))])


@pytest.mark.slow
@pytest.mark.parametrize("seed", some_in_ci(range(30), every=4))
def test_any_candidate_of_a_random_workload_agrees_with_numpy(seed):
    rng = random.Random(seed)
    spec, space = random_spec(rng), ts.resolve("host", options={"cpu-gemm": {"depths": [4, 16, 128]}})
    workload = load_workload(spec)
    for family in space.families:
        opened = bind_family(family, workload.func)
        for index in rng.sample(range(size := min(opened.size, 10_000)), min(size, 2)):
            recipe = opened.draw(seed, index).recipe
            assert_computes(space, workload, family, opened.lower(recipe), reference_for(spec), recipe[:120])
