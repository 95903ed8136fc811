"""What nvcc shows of the kernels on `mma.sync`. Their values are tested on a GPU."""

import re

import pytest

import tunespace as ts
from tests.support.candidates import first_guess
from tunespace.search.kinds import bind_family
from tunespace.workloads.sources import load_workload

H100 = "nvidia/nvidia-h100"


@pytest.mark.parametrize(
    ("only", "spec", "instruction"),
    [
        (["mma-pipeline"], "matmul:3000x4000x2008:bf16+bias+relu", "m16n8k16.row.col.f32.bf16"),
        (["mma-pipeline"], "conv2d:2x14x14x64x48x3x3:f16", "m16n8k16.row.col.f32.f16"),
        (["wmma-tiling", "mma-i8-i32"], "dense:256x256x512:i8", "m16n8k32.row.col.s32.s8"),
    ],
)
def test_operands_go_by_asynchronous_copies_and_ldmatrix_into_registers(nvcc, tmp_path, only, spec, instruction):
    code = first_guess(nvcc, tmp_path, ts.resolve(H100, only=only), load_workload(spec))[0]
    assert all(x in code for x in (f"mma.sync.aligned.{instruction}", "ldmatrix", "cp.async.cg"))
    assert ".local" not in code


def test_arrays_of_registers_keep_their_size():
    space = ts.resolve(H100, only="mma-pipeline", options={"mma-pipeline": {"warp_tiles": [32]}})
    family = bind_family(space.families[0], load_workload("dense:256x256x256:f16").func)
    module = space.backend.generate(family.lower(family.draw(0, 0).recipe), space.target.tvm)
    assert re.findall(r"uint \w+\[(\d+)\];", module.imports[0].inspect_source()) == ["16", "16"]


@pytest.mark.parametrize("card", ["nvidia/geforce-rtx-3070", "nvidia/nvidia-a100"])
def test_the_stages_use_the_cards_shared_memory_and_no_more(card):
    space = ts.resolve(card, only="mma-pipeline")
    settings = bind_family(space.families[0], load_workload("dense:4096x4096x4096:f16").func).table.ranked
    most = max((x["rows"] + x["columns"]) * x["depth_bytes"] * x["stages"] for _, x in settings)
    assert 0.9 * space.target.max_shared_bytes < most <= space.target.max_shared_bytes


@pytest.mark.parametrize(
    ("spec", "reason"),
    [
        ("matmul:64x64x64:f32", "needs float16 or bfloat16 or int8"),
        ("gemv:64x64:f16", "vector"),
        ("matmul:64x60x64:f16", "not whole vectors of 16 bytes"),
        ("matmul:64x64x64:i8", "not contiguous along K"),
    ],
)
def test_what_the_pipeline_declines(spec, reason):
    (verdict,) = bind_family(ts.resolve(H100, only="mma-pipeline").families[0], load_workload(spec).func).verdicts
    assert reason in verdict.reason
    assert not verdict.applied
