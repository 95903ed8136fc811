import json
import re

import pytest
from tvm import te, topi

import tunespace as ts
from tests.support.candidates import first_guess
from tests.support.specs import reference_for
from tests.support.values import arguments_for, assert_matches
from tunespace.search.kinds import bind_family
from tunespace.workloads.sources import load_workload


def kinds_of(spec, target):
    """The most promising setting of each kind: held or not, split or not, stacked or not."""
    space, workload = ts.resolve(target, only="register-rows"), load_workload(spec)
    family = bind_family(space.families[0], workload.func)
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
    code, knobs = first_guess(nvcc, tmp_path, space, workload)
    loads = re.findall(r"ld\.global\S*", code)
    assert all(re.search(r"v4\.[bfu]32|v2\.[bu]64", x) for x in loads)
    row = workload.parameters[0]
    assert len(loads) == (len(workload.parameters) - 1) * -(-row.nbytes // row.shape[0] // 16 // knobs["threads"])
    assert "shfl.sync" in code
    assert ".local" not in code


@pytest.mark.parametrize(("card", "launches"), [("nvidia/nvidia-h100", 1), ("nvidia/nvidia-a100", 3)])
def test_few_long_rows_are_split_and_take_one_launch_where_there_are_clusters(nvcc, tmp_path, card, launches):
    code, knobs = first_guess(
        nvcc, tmp_path, ts.resolve(card, only="register-rows"), load_workload("softmax:8x65536:f32")
    )
    assert knobs["splits"] > 1
    assert code.count(".entry") == launches
    assert ".local" not in code


@pytest.mark.parametrize("spec", ["sum:1000x37:f32:axis=0", "sum:256x6:i32:axis=0", "matmul:1x72x300:f32+bias+relu"])
def test_strided_reductions_compute_on_opencl(pocl, spec):
    space, workload = ts.resolve("opencl", only="strided-reduce"), load_workload(spec)
    family = bind_family(space.families[0], workload.func)
    ranked = family.table.ranked
    for _, knobs in (ranked[0], ranked[-1]):
        pocl.run(family.lower(json.dumps({"knobs": knobs})).mod, space.target, arguments := arguments_for(workload))
        assert_matches(reference_for(spec), arguments, str(knobs))


@pytest.mark.parametrize("spec", ["sum:16384x4096:f32:axis=0", "sum:3001x1000:f16:axis=0"])
def test_a_strided_reduction_reads_its_input_in_128_bits(nvcc, tmp_path, spec):
    code, _ = first_guess(nvcc, tmp_path, ts.resolve("nvidia/nvidia-h100", only="strided-reduce"), load_workload(spec))
    (slices,) = [x for x in code.split(".entry")[1:] if "bar.sync" not in x]
    assert {bool(re.search(r"v4\.[bfu]32|v2\.[bu]64", x)) for x in re.findall(r"ld\.global\S*", slices)} == {True}
    assert ".local" not in code


@pytest.mark.parametrize("spec", ["sum:64x64:f32", "softmax:64x64:f32", "matmul:8x64x64:f32"])
def test_other_reductions_are_not_strided(spec):
    family = bind_family(ts.resolve("opencl", only="strided-reduce").families[0], load_workload(spec).func)
    assert [(x.applied, x.is_fault) for x in family.verdicts] == [(False, False)]


def test_a_maximum_over_a_middle_axis(pocl):
    x = te.placeholder((3, 259, 12), "float32", "X")
    space, workload = (
        ts.resolve("opencl", only="strided-reduce"),
        load_workload(te.create_prim_func([x, topi.max(x, 1)])),
    )
    family = bind_family(space.families[0], workload.func)
    pocl.run(family.lower(family.draw(0, 0).recipe).mod, space.target, arguments := arguments_for(workload))
    assert (arguments[1] == arguments[0].max(axis=1)).all()
