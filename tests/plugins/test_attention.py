"""What the attention plugin reads from TIR, what it declines, and that its GPU kernels compile."""

import subprocess

import pytest
from tvm import te, tirx

import tunespace as ts
from tests.support.attention import Problem, assert_right, opened, random_problem
from tunespace.workloads.sources import load_workload
from tunespace_attention.gpu.problem import find_gpu_attention
from tunespace_attention.reading import find_attention

H100, A100 = "nvidia/nvidia-h100", "nvidia/nvidia-a100"


def read(workload):
    return find_attention(load_workload(workload).func)


@pytest.mark.parametrize(
    ("masks", "keys"),
    [
        (("causal",), 271),
        (("window",), 300),
        (("chunks",), 170),
        (("causal", "window"), 171),
        (("lowest causal",), 271),
        (("lowest causal", "padding"), 400),  # a row whose earlier keys are all padding attends to the later ones
        (("prefix", "pairs"), 400),
    ],
)
def test_masks_by_position_bound_the_keys(masks, keys):
    """Query 200 stands at position 270 of 400, and the reach of the windows and chunks is 170."""
    problem = Problem(queries=330, keys=400, masks=masks)
    assert problem.reach == 170
    assert read(problem.function()).keys_seen(200, 200) == keys


def test_shared_heads_are_found_in_a_fused_projection():
    found = read(Problem(kv_heads=2, group=3, layout="fused", merges_heads=True).function())
    assert (found.batches, found.group, found.position.extent, found.column.extent) == (4, 3, 70, 64)
    assert [tensor.layout.offset for tensor in (found.q, found.k, found.v)] == [0, 6 * 64, 8 * 64]
    assert (found.k.layout[found.key], found.out.layout[found.position]) == (10 * 64, 6 * 64)


def by_hand(peak_of=lambda s: s, weight=lambda e, total, j: e / total, reads_peak=True):
    q, k, v = (te.placeholder((8, 8), "float32", name) for name in "qkv")
    d, a, b, c = (te.reduce_axis((0, 8)) for _ in range(4))
    scores = te.compute((8, 8), lambda i, j: te.sum(q[i, d] * k[j, d], d))
    peak = te.compute((8,), lambda i: te.max(peak_of(scores(i, a.var)), a))
    exp = te.compute((8, 8), lambda i, j: tirx.exp(scores(i, j) - peak(i) if reads_peak else scores(i, j) * peak(i)))
    total = te.compute((8,), lambda i: te.sum(exp[i, b], b))
    out = te.compute((8, 8), lambda i, e: te.sum(weight(exp(i, c.var), total(i), c.var) * v[c, e], c))
    return te.create_prim_func([q, k, v, out])


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"peak_of": lambda s: s * 2}, "not of the scores less their maximum"),
        ({"reads_peak": False}, "does not subtract the maximum"),
        ({"weight": lambda e, total, j: e / (total + 1)}, "changed after the softmax"),
        ({"weight": lambda e, total, j: e / total * j.astype("float32")}, "changed after the softmax"),
        ({"weight": lambda e, total, j: e / total * total}, "changed after the softmax"),
    ],
)
def test_what_only_resembles_attention_is_declined(changes, reason):
    assert read(by_hand())
    assert reason in read(by_hand(**changes)).reason


@pytest.mark.parametrize(
    ("spec", "reason"),
    [
        ("attention:1x2x9x9x64:f32", "not all float16 or all bfloat16"),
        ("attention:1x2x9x9x20:f16", "its head size is 20"),
        ("attention:1x2x9x9x264:f16", "its head size is 264"),
        ("softmax:8x8:f16", "it has 2 reductions"),
    ],
)
def test_the_gpu_kernels_say_what_they_cannot_take(spec, reason):
    assert reason in find_gpu_attention(load_workload(spec).func).reason


def test_a_spec_refuses_heads_that_cannot_be_shared():
    with pytest.raises(ts.TunespaceError, match="6 heads cannot be shared out evenly"):
        load_workload("attention:1x6x9x9x64:f16:kv_heads=4")


@pytest.mark.slow
@pytest.mark.parametrize("seed", [2, *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(3, 40))])
def test_random_problems_are_read_right(seed):
    assert_right(random_problem(seed, ("float32",)), "attention-cpu", "host")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rule", "target", "queries", "instructions"),
    [
        ("attention-wgmma", H100, 300, ["wgmma.mma_async", "cp.async.bulk.tensor"]),
        ("attention-mma", A100, 1, ["mma.sync"]),
    ],
)
def test_the_gpu_kernels_compile(nvcc, tmp_path, rule, target, queries, instructions):
    problem = Problem(queries=queries, keys=2000, masks=("causal", "padding"), changes=("cap", "bias"))
    _, space, family = opened(problem, rule, target)
    module = space.backend.generate(family.lower(family.draw(0, 0).recipe), space.target.tvm)
    (tmp_path / "k.cu").write_text(module.imports[0].inspect_source())
    arch = space.target.attributes["arch"]
    command = [nvcc, "--cubin", "--keep", f"-gencode=arch={arch.replace('sm', 'compute')},code={arch}", "k.cu"]
    said = subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True, timeout=120).stderr
    assert "serialized" not in said
    ptx = (tmp_path / "k.ptx").read_text()
    assert all(instruction in ptx for instruction in instructions)
    assert ptx.count(".entry") == (2 if queries == 1 else 1)  # decoding has a combining kernel
