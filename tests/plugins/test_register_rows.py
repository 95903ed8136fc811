import json
import re
import subprocess

import pytest

import tunespace as ts
from tests.support.specs import reference_for
from tests.support.values import arguments_for, assert_matches
from tunespace.families import open_family
from tunespace.workloads import load_workload


def kinds_of(spec, target):
    """The most promising setting of each kind: held or not, split or not, stacked or not."""
    space, workload = ts.resolve(target, only="register-rows"), load_workload(spec)
    family = open_family(space.families[0], workload.func)
    kinds = {(x["hold"], x["splits"] > 1, x["stacked"] > 1): x for _, x in reversed(family.table.ranked)}
    assert kinds, family.verdicts
    return space, workload, [(x, family.lower(json.dumps({"knobs": x}))) for x in kinds.values()]


@pytest.mark.parametrize(
    "spec",
    [
        "softmax:6x1000:f32",
        "layer_norm:4x333:f32+bias+gelu",
        "rms_norm:1x2050:f32",
        "gemv:10x516:f32+bias",
        "sum:7x5:i32",
    ],
)
def test_every_kind_of_setting_computes_on_opencl(pocl, spec):
    space, workload, kinds = kinds_of(spec, "opencl")
    for knobs, lowered in kinds:
        pocl.run(lowered.mod, space.target, arguments := arguments_for(workload))
        assert_matches(reference_for(spec), arguments, str(knobs))


@pytest.mark.parametrize("spec", ["softmax:8192x4096:f32", "layer_norm:8192x768:f16", "rms_norm:4096x4096:bf16"])
def test_the_first_guess_reads_each_row_once_in_128_bits_and_spills_nothing(nvcc, tmp_path, spec):
    space, workload = ts.resolve("nvidia/nvidia-h100", only="register-rows"), load_workload(spec)
    family = open_family(space.families[0], workload.func)
    recipe = family.draw(0, 0).recipe
    (tmp_path / "k.cu").write_text(
        space.backend.generate(family.lower(recipe), space.target.tvm).imports[0].inspect_source()
    )
    subprocess.run([nvcc, "--ptx", "-arch=sm_90", "k.cu"], cwd=tmp_path, check=True)
    code, knobs = (tmp_path / "k.ptx").read_text(), json.loads(recipe)["knobs"]
    loads = re.findall(r"ld\.global\S*", code)
    assert all(re.search(r"v4\.[bfu]32|v2\.[bu]64", x) for x in loads)
    row = workload.parameters[0]
    assert len(loads) == (len(workload.parameters) - 1) * -(-row.nbytes // row.shape[0] // 16 // knobs["threads"])
    assert "shfl.sync" in code
    assert ".local" not in code
