"""Values of the attention plugin's GPU kernels, against NumPy."""

import shutil
import subprocess
import sys

import pytest

from tests.support.attention import assert_right, random_problem


def rules_of(target):
    if target.sm < 80:
        pytest.skip("needs an Ampere GPU or later")
    return ["attention-mma", *["attention-wgmma"] * (target.sm == 90)]


@pytest.mark.parametrize("seed", range(200))
def test_random_shapes_layouts_masks_scores_and_knobs(gpu, seed):
    for rule in rules_of(gpu.target):
        assert_right(random_problem(seed), rule, gpu.target)


@pytest.mark.parametrize(("tool", "first"), [("memcheck", 0), ("memcheck", 3), ("memcheck", 6), ("memcheck", 9)])
def test_a_sample_is_clean_under_compute_sanitizer(gpu, tool, first):
    sanitizer = shutil.which("compute-sanitizer") or pytest.skip("needs compute-sanitizer")
    script = (
        "import sys; sys.modules['torch'] = None\n"
        "from tests.support.attention import assert_right, random_problem\n"
        f"for seed in range({first}, {first + 3}):\n"
        f"    for rule in {rules_of(gpu.target)}: assert_right(random_problem(seed), rule, 'cuda')"
    )
    options = [f"--tool={tool}", "--target-processes=application-only", "--error-exitcode=9"]
    done = subprocess.run(
        [sanitizer, *options, sys.executable, "-c", script], capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    assert " 0 errors" in done.stdout
