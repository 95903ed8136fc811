import pytest

import tunespace as ts
from tests.support.candidates import drawn, kernel_of
from tests.support.cases import CASES
from tests.support.specs import reference_for
from tests.support.values import arguments_for, assert_matches
from tunespace.workloads import load_workload


def assert_candidates_match(workload, reference):
    space = ts.resolve("host")
    candidates = list(drawn(space, workload, 3))
    assert "cpu_tiling/loops" in {family.name for family, _ in candidates}
    for family, lowered in candidates:
        arguments = arguments_for(workload)
        kernel_of(space, workload, family, lowered)(*arguments)
        assert_matches(reference, arguments, family.name)


@pytest.mark.parametrize("name", CASES)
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
def test_vectors_are_as_wide_as_the_target_has(target, instruction):
    import re

    space = ts.resolve(target, only="cpu-microkernel")
    ((_, lowered),) = drawn(space, load_workload("matmul:96x192x64:f32"), 1)
    assembly = space.backend.generate(lowered, space.target.tvm).inspect_source("asm")
    assert len(re.findall(instruction, assembly)) >= 8
