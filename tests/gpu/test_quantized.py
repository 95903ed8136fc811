import importlib
import random
import shutil
import subprocess
import sys

import numpy as np
import pytest
import tvm

import tunespace as ts
from tests.support.candidates import kernel_of
from tests.support.mlc import mlc_product, mlc_weight
from tests.support.values import arguments_for, assert_matches
from tunespace.search.kinds import bind_family
from tunespace.workloads.sources import load_workload

RULES = ["quantized-mma", "quantized-wgmma", "quantized-gemv", "quantized-batch"]
ROWS = {
    "mma": [1, 3, 8, 13, 16, 40, 70],
    "wgmma": [9, 64, 100, 700],
    "gemv": [1, 3],
    "batch": [1, 5, 8, 13, 16, 27, 32],
}
LAYOUTS = ["gptq", "awq", "nibbles", "nf4", "mxfp4", "bytes"]


@pytest.fixture
def layers(torch):
    return importlib.import_module("tests.support.quantized")


def space_of(rule, gpu):
    if rule == "quantized-wgmma" and gpu.target.sm != 90:
        pytest.skip("needs a Hopper GPU")
    return ts.resolve("cuda", only=rule)


def some_kernels(space, workload, rng, count=3):
    bound = bind_family(space.families[0], workload.func)
    assert bound.table.ranked, bound.table.verdict.reason
    for _, knobs in [bound.table.ranked[0], *rng.choices(bound.table.ranked, k=count - 1)]:
        yield knobs, kernel_of(space, workload, bound.family, bound.lower(bound.candidate_for(knobs).recipe))


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("rule", RULES)
def test_random_shapes_and_settings_give_the_right_values(gpu, layers, rule, seed):
    rng = random.Random(seed)
    rows = rng.choice(ROWS[rule[10:]])
    dtype = rng.choice(["f16", "bf16", *["f32"] * (rule == "quantized-gemv")])
    weights, group = rng.choice(["i4", "u4", "i8", "u8"]), rng.choice([32, 64, 96, 128, 256])
    depth = group * {"quantized-wgmma": 2, "quantized-batch": 4}.get(rule, 1) * rng.randint(1, 40)
    spec = f"dense:{rows}x{rng.choice([24, 301, 512, 5000])}x{depth}:{dtype}:weights={weights}:group={group}+residual"
    workload = load_workload(spec)
    arguments, sums = layers.spec_arguments(workload, int(weights[1]))
    for knobs, kernel in some_kernels(space_of(rule, gpu), workload, rng):
        arguments[-1][...] = np.nan
        kernel(*arguments)
        assert_matches(lambda *inputs: sums + inputs[-1], arguments, f"{spec} {knobs}")


@pytest.mark.parametrize("rule", RULES)
def test_bfloat16_weights_are_exact_on_both_sides_of_the_shortcuts_limits(gpu, rule):
    """Each 256 columns have scales of one size, so that some blocks take the shortcut and others cannot."""
    exponents, rng = np.repeat([-126, -111, -110, -6, 10, 11, 100, 0], 256), np.random.default_rng(0)
    rows = 16 if rule == "quantized-wgmma" else 8
    workload = load_workload(f"dense:{rows}x{len(exponents)}x128:bf16:weights=i4:group=64")
    x, words, scales, y = arguments_for(workload)
    words[...] = rng.integers(0, 2**32, words.shape)
    scales[...] = rng.choice([-1, 1], scales.shape) * rng.uniform(1, 1.99, scales.shape) * 2.0 ** exponents[:, None]
    scales[-100::3] = 0
    codes = (words[..., None] >> np.arange(0, 32, 4) & 15).reshape(*scales.shape, -1)
    weight = ((codes - 8) * scales[..., None].astype("float64")).astype(scales.dtype).reshape(-1, 128)
    for knobs, kernel in some_kernels(space_of(rule, gpu), workload, random.Random(0), 2):
        for first in range(0, 128, rows):
            x[...] = np.eye(rows, 128, first)
            kernel(x, words, scales, y)
            np.testing.assert_array_equal(
                y.astype("float64"), weight.T[first : first + rows].astype("float64"), str(knobs)
            )


@pytest.mark.parametrize("rule", ["quantized-mma", "quantized-batch"])
def test_codes_that_are_too_large_for_the_cache_give_the_right_values(gpu, layers, rule):
    workload = load_workload("dense:11x8200x4224:bf16:weights=i4:group=128")
    arguments, sums = layers.spec_arguments(workload, 4)
    for knobs, kernel in some_kernels(space_of(rule, gpu), workload, random.Random(0), 4):
        arguments[-1][...] = np.nan
        kernel(*arguments)
        assert_matches(lambda *_: sums, arguments, str(knobs))


@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
@pytest.mark.parametrize("rule", ["quantized-mma", "quantized-batch"])
def test_a_sample_is_clean_under_compute_sanitizer(gpu, rule, tool):
    sanitizer = shutil.which("compute-sanitizer") or pytest.skip("needs compute-sanitizer")
    script = (
        "import random, tunespace as ts\n"
        "from tests.gpu.test_quantized import arguments_for, load_workload, some_kernels\n"
        "workload = load_workload('dense:13x301x1920:bf16:weights=i4:group=96')\n"
        f"for _, kernel in some_kernels(ts.resolve('cuda', only={rule!r}), workload, random.Random(0)):\n"
        "    kernel(*arguments_for(workload))"
    )
    options = [f"--tool={tool}", "--target-processes=application-only", "--report-api-errors=no", "--error-exitcode=9"]
    done = subprocess.run(
        [sanitizer, *options, sys.executable, "-c", script], capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]


@pytest.mark.parametrize("spec", ["dense:1x1000x2048:bf16", "dense:5x77x1000:f16", "dense:8x2048x8200:f16"])
def test_few_rows_take_plain_weights_too(gpu, spec):
    arguments = arguments_for(workload := load_workload(spec))
    for knobs, kernel in some_kernels(space_of("quantized-mma", gpu), workload, random.Random(0), 4):
        arguments[-1][...] = np.nan
        kernel(*arguments)
        assert_matches(lambda x, weight: x @ weight.T, arguments, str(knobs))


@pytest.mark.parametrize("rule", RULES[:2])
def test_the_codes_of_a_module_in_the_style_of_mlc_are_read_in_place_at_any_size(gpu, rule, db, tmp_path):
    module = tvm.IRModule({"matmul": mlc_product(tvm.ir.Var("rows", "int64"), 200, 1280)})
    done = ts.export(module, tmp_path / "lib.so", space_of(rule, gpu), db=db, dims={"rows": "17..32"})
    assert {fallback.schedule for fallback in done.fallbacks} == {"guess"}
    library, rng = tvm.runtime.load_module(str(done.path)), np.random.default_rng(0)
    words, scales = rng.integers(0, 2**32, (200, 160), "uint32"), rng.normal(0, 0.1, (200, 40)).astype("float16")
    for rows in (17, 27, 32):
        x, y = (
            rng.normal(size=(1, rows, 1280)).astype("float16"),
            tvm.runtime.empty((1, rows, 200), "float16", tvm.cuda()),
        )
        library["matmul"](*(tvm.runtime.tensor(each, tvm.cuda()) for each in (words, scales, x)), y)
        assert_matches(lambda x: x @ mlc_weight(words, scales).T, [x, y.numpy()])


def test_a_small_batch_of_any_size_takes_one_kernel(gpu, torch, layers, db, tmp_path):
    layer, x, _ = layers.exported_layer("gptq", 32, 264, 512, 64, torch.float16)
    program = torch.export.export(layer, (x,), dynamic_shapes=({1: torch.export.Dim("rows", min=17, max=32)},))
    done = ts.export(program, tmp_path / "lib.so", space_of("quantized-batch", gpu), db=db, dims={"x.1": "17..32"})
    assert {fallback.schedule for fallback in done.fallbacks} == {"guess"}
    run = ts.load(done.path)
    for rows in (17, 27, 32):
        assert_matches(lambda rows=rows: layer(x[:, :rows]).double().numpy(), [run(x[:, :rows].clone()).numpy()])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("rule", RULES)
def test_each_layout_decodes_to_the_very_weights_that_pytorch_has(gpu, torch, layers, rule, layout, db, tmp_path):
    """Rows of the identity bring each weight out by itself, so a difference in one rounding would show."""
    dtype = torch.bfloat16 if (RULES.index(rule) + LAYOUTS.index(layout)) % 2 else torch.float16
    rows, space = {"quantized-gemv": 8, "quantized-batch": 16}.get(rule, 64), space_of(rule, gpu)
    layer, x, _ = layers.exported_layer(layout, rows, 264, 512, 32 if layout == "mxfp4" else 64, dtype)
    layer.bias.zero_()
    program = torch.export.export(layer, (x,))
    (fallback,) = ts.export(program, tmp_path / "lib.so", space, db=db).fallbacks
    assert fallback.detail == f"family {rule.replace('-', '/')}"
    run = ts.load(tmp_path / "lib.so")
    got = torch.cat([run(part[None].clone())[0] for part in torch.eye(512, dtype=dtype).split(rows)])
    assert torch.equal(got, layer.decoded().T)


@pytest.mark.parametrize(("layout", "rows"), [("", 1), ("gptq", 1), ("nibbles", 3)])
def test_a_norm_a_gate_and_a_residual_run_inside_their_products(gpu, torch, layers, layout, rows, db, tmp_path):
    block, x = layers.normalised_block(layout, torch.float16), torch.randn(1, rows, 256).half()
    program, space = torch.export.export(block, (x,)), space_of("quantized-mma", gpu)
    tasks = ts.tune_model(program, space, trials=6, db=db).tasks
    assert [task.failures for task in tasks] == [{}, {}]
    ts.export(program, tmp_path / "lib.so", space, db=db, require_tuned=True)
    torch.testing.assert_close(ts.load(tmp_path / "lib.so")(x), block(x).detach(), atol=2e-2, rtol=1e-2)
