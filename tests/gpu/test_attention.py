"""Values of the attention plugin's GPU kernels, against NumPy."""

import shutil
import subprocess
import sys

import numpy as np
import pytest

import tunespace as ts
from tests.support.attention import Problem, assert_right, random_problem

RULES = ("attention-mma", "attention-wgmma")


@pytest.fixture
def rules(gpu):
    return RULES[: 1 + (gpu.target.sm == 90)] if gpu.target.sm >= 80 else pytest.skip("needs an Ampere GPU or later")


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("seed", range(200))
def test_random_shapes_layouts_masks_scores_and_knobs(gpu, rules, seed, rule):
    if rule not in rules:
        pytest.skip("needs a Hopper GPU")
    assert_right(random_problem(seed), rule, gpu.target)


@pytest.mark.parametrize("masks", [("causal",), ("padding", "window")])
def test_blocks_that_take_many_tiles_in_turn(gpu, rules, masks):
    problem = Problem(batch=23, kv_heads=3, group=2, queries=330, keys=400, depth=32, masks=masks, changes=("ramp",))
    assert_right(problem, rules[-1], gpu.target, order="sections")


@pytest.mark.parametrize("name", ["one projection", "padding", "a cache", "onnx", "GroupQueryAttention"])
def test_a_model_is_right_with_its_attention_tuned(gpu, rules, torch, tmp_path, name):
    from tests.support.attention_forms import assert_tuned_form_is_right

    assert_tuned_form_is_right(name, "float16", ts.resolve(gpu.target, only=rules), tmp_path)


@pytest.mark.parametrize(("rotation", "rows", "size"), [("halves", 1, 64), ("pairs", 7, 72), ("a part", 16, 40)])
def test_queries_that_the_kernel_rotates_give_the_right_values(gpu, rules, torch, db, tmp_path, rotation, rows, size):
    from tests.support.attention_forms import decoding_step

    model, inputs, want = decoding_step(rotation, "float16", rows, size)
    space = ts.resolve(gpu.target, only=rules)
    (task,) = ts.tune_model(model, space, trials=6, db=db).tasks
    assert not task.failures
    got = ts.load(ts.export(model, tmp_path / "model.so", space, db=db, require_tuned=True).path)(*inputs)
    np.testing.assert_allclose(got, want, atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize("first", range(0, 16, 2))
def test_a_sample_is_clean_under_compute_sanitizer(rules, first):
    sanitizer = shutil.which("compute-sanitizer") or pytest.skip("needs compute-sanitizer")
    script = (
        "import sys; sys.modules['torch'] = None\n"
        "from tests.support.attention import assert_right, random_problem\n"
        f"for seed in range({first}, {first + 2}):\n"
        f"    for rule in {rules}: assert_right(random_problem(seed), rule, 'cuda')"
    )
    options = ["--target-processes=application-only", "--error-exitcode=9"]
    done = subprocess.run(
        [sanitizer, *options, sys.executable, "-c", script], capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    assert "ERROR SUMMARY: 0 errors" in done.stdout
