import ctypes
import mmap
import random
import re
from math import inf

import numpy as np
import pytest
from tvm import te, tirx

import tunespace as ts
from tests.support.candidates import drawn, kernel_of
from tests.support.values import arguments_for, widened
from tunespace.runtime.arguments import ALIGNMENT
from tunespace.search.kinds import bind_family
from tunespace.workloads.sources import load_workload

LOWEST = np.finfo(np.float32).min
LAYOUTS = ["rows", "keys"]


def fenced(array):
    """A copy that ends, as nearly as its alignment allows, at a page which cannot be read."""
    size = -(-array.nbytes // ALIGNMENT) * ALIGNMENT
    room = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, room + mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + room), mmap.PAGESIZE, 0) == 0
    copy = memory[room - size :][: array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def compiled(workload, lanes_along=None, rng=None, target="host", **options):
    """The most promising setting with the given lanes, or a random one, as a function of the inputs."""
    space = ts.resolve(target, only="attention-cpu", options={"attention-cpu": {"blocks": [5, 16, 40]}}, **options)
    bound = bind_family(space.families[0], workload.func)
    assert bound.table.ranked, bound.table.verdict.reason
    settings = [knobs for _, knobs in bound.table.ranked if lanes_along in (None, knobs["lanes_along"])]
    knobs = rng.choice(settings) if rng else settings[0]
    kernel = kernel_of(space, workload, bound.family, bound.lower(bound.candidate_for(knobs).recipe))

    def run(*inputs):
        arguments = [fenced(array) for array in (*inputs, arguments_for(workload)[-1])]
        arguments[-1][...] = 99
        kernel(*arguments)
        return widened(arguments[-1])

    return run


def average(scores, values):
    """A row without keys gives zeros."""
    with np.errstate(invalid="ignore"):
        weights = np.exp(scores - np.maximum(scores.max(-1, keepdims=True), LOWEST))
        total = weights.sum(-1, keepdims=True)
        return weights @ values / np.where(total == 0, 1, total)


def reference(spec, *inputs):
    options = {name: int(value) for name, value in re.findall(r"(\w+)=(\d+)", spec)}
    q, k, v, *others = map(widened, inputs)
    (_, heads, queries, size), keys = q.shape, k.shape[2]
    slopes, bias, is_valid, lengths = (
        others.pop(0) if options.get(name) else None for name in ("alibi", "bias", "padding", "lengths")
    )
    k, v = (np.repeat(x, heads // x.shape[1], axis=1) for x in (k, v))
    valid = keys if lengths is None else lengths[:, None, None, None]
    ahead = np.arange(keys) - (np.arange(queries)[:, None] + valid - queries)
    scores = q @ k.swapaxes(2, 3) / np.sqrt(size)
    if cap := options.get("cap"):
        scores = cap * np.tanh(scores / cap)
    scores = scores + (0 if slopes is None else slopes[:, None, None] * ahead) + (0 if bias is None else bias)
    seen = (np.arange(keys) < valid) & (abs(ahead) < options.get("window", inf))
    seen = seen & (ahead <= 0 if options.get("causal") else True)
    seen = seen & (True if is_valid is None else is_valid[:, None, None, :] != 0)
    return average(np.where(seen, scores, -inf), v) + sum(others)


def inputs_for(workload, seed=0):
    rng, inputs = np.random.default_rng(seed), arguments_for(workload, seed)[:-1]
    keys = inputs[1].shape[2]
    for parameter, array in zip(workload.parameters, inputs, strict=False):
        if parameter.dtype == "bool":
            array[...] = (rng.random(array.shape) < 0.7) & (
                np.arange(keys) < rng.integers(keys + 1, size=(len(array), 1))
            )
        elif parameter.dtype == "int32":
            array[...] = rng.integers(keys + 1, size=array.shape)
        elif parameter.name == "slopes":
            array /= 8
    return inputs


def assert_spec_computes(spec, lanes_along=None, rng=None, **options):
    workload = load_workload(spec)
    run = compiled(workload, lanes_along, rng, **options)
    for seed in range(3):
        inputs = inputs_for(workload, seed)
        np.testing.assert_allclose(run(*inputs), reference(spec, *inputs), rtol=2e-5, atol=2e-5, err_msg=spec)


@pytest.mark.parametrize(
    ("spec", "lanes_along"),
    [
        ("attention:2x2x23x19x7:f32:kv_heads=1:causal=1:window=9:cap=3+residual", "rows"),  # some rows see no key
        ("attention:4x4x3x53x24:f32:kv_heads=2:causal=1:alibi=1:bias=1:padding=1:lengths=1", "keys"),
    ],
)
def test_masks_and_score_changes_agree_with_numpy(spec, lanes_along):
    assert_spec_computes(spec, lanes_along)


@pytest.mark.parametrize(
    "lanes_along", ["rows", pytest.param("keys", marks=[pytest.mark.slow, pytest.mark.exhaustive])]
)
def test_extreme_scores_behave_as_in_the_plain_function(lanes_along):
    workload = load_workload(spec := "attention:1x1x7x45x16:f32:bias=1:padding=1")
    *_, is_valid = inputs = inputs_for(workload)
    is_valid[...] = np.arange(45) % 11 != 0
    (bias,) = inputs[3]
    bias[0], bias[1], bias[2, :30], bias[3, 20], bias[4, 20], bias[5, 40] = LOWEST, -inf, LOWEST, np.nan, inf, 1e30
    bias[6, 11] = np.nan  # of a hidden key
    got = compiled(workload, lanes_along)(*inputs)
    np.testing.assert_allclose(got, reference(spec, *inputs), rtol=2e-5, atol=2e-5)
    assert np.isnan(got[0, 0]).all(axis=1).tolist() == [False, False, False, True, True, False, False]


def interleaved(queries, keys, depth, columns, is_transposed, dtype="float32"):
    """Heads lie inside positions, the queries are a slice, and the scores are rounded to `dtype`, as is the result."""
    q = te.placeholder((queries + 1, 2, depth + 3), name="Q")
    k = te.placeholder((2, depth, keys) if is_transposed else (keys, 2, depth), name="K")
    v = te.placeholder((keys, 2, columns), name="V")
    d, j, m, n = (te.reduce_axis((0, size)) for size in (depth, keys, keys, keys))
    products = te.compute(
        (2, queries, keys),
        lambda h, i, j: te.sum(q[i + 1, h, d + 2] * (k[h, d, j] if is_transposed else k[j, h, d]), axis=d),
    )
    scores = te.compute(products.shape, lambda *at: products(*at).astype(dtype).astype("float32"))
    peak = te.compute((2, queries), lambda h, i: te.max(scores[h, i, j], axis=j))
    exp = te.compute(scores.shape, lambda h, i, j: tirx.exp(scores[h, i, j] - peak[h, i]))
    total = te.compute((2, queries), lambda h, i: te.sum(exp[h, i, m], axis=m))
    out = te.compute((queries, 2, columns), lambda i, h, e: te.sum(exp[h, i, n] / total[h, i] * v[n, h, e], axis=n))
    return te.create_prim_func([q, k, v, te.compute(out.shape, lambda *at: out(*at).astype(dtype))])


def assert_interleaved_computes(sizes, is_transposed, lanes_along, dtype="float32", rng=None):
    workload = load_workload(interleaved(*sizes, is_transposed, dtype))
    q, k, v, out = arguments_for(workload)
    q, k = np.round(q * 8) / 8, np.round(k * 8) / 8  # their products are exact, so both sides round them alike
    products = np.einsum("ihd,hdj->hij" if is_transposed else "ihd,jhd->hij", q[1:, :, 2:-1], k)
    want = average(widened(products.astype(out.dtype)), v.swapaxes(0, 1)).swapaxes(0, 1)
    tolerance = 2e-5 if dtype == "float32" else 1e-2
    np.testing.assert_allclose(compiled(workload, lanes_along, rng)(q, k, v), want, rtol=tolerance, atol=tolerance)


def test_strided_tensors_and_transposed_keys_are_read_in_place():
    assert_interleaved_computes((3, 37, 8, 24), True, "keys")


def exported(queries, keys):
    """As models write it: a boolean mask for each row, positions in int64, and zeros in place of NaN weights."""
    q, k, v = (te.placeholder((n, 16), name=name) for n, name in ((queries, "Q"), (keys, "K"), (keys, "V")))
    shown, places = te.placeholder((queries, keys), "bool", "shown"), te.placeholder((keys,), "int64", "places")
    d, j, m, n = (te.reduce_axis((0, size)) for size in (16, keys, keys, keys))
    products = te.compute((queries, keys), lambda i, j: te.sum(q[i, d] * k[j, d], axis=d))

    def score(i, j):
        slope = (places[j] - i.astype("int64")).astype("float32") * 0.01
        return tirx.if_then_else(shown[i, j], products[i, j] + slope, tirx.const(-inf, "float32"))

    scores = te.compute(products.shape, score)
    peak = te.compute((queries,), lambda i: te.max(scores[i, j], axis=j))
    exp = te.compute(scores.shape, lambda i, j: tirx.exp(scores[i, j] - peak[i]))
    total = te.compute((queries,), lambda i: te.sum(exp[i, m], axis=m))
    weights = te.compute(scores.shape, lambda i, j: exp[i, j] / total[i])
    kept = te.compute(scores.shape, lambda *at: tirx.Select(tirx.isnan(weights(*at)), 0.0, weights(*at)))
    out = te.compute((queries, 16), lambda i, e: te.sum(kept[i, n] * v[n, e], axis=n))
    return te.create_prim_func([q, k, v, shown, places, out])


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("lanes_along", LAYOUTS)
def test_a_mask_for_each_row_and_a_test_for_nan_agree_with_numpy(lanes_along):
    workload = load_workload(exported(7, 37))
    q, k, v, shown, places, _ = arguments_for(workload)
    shown[...], shown[2], q[4, 0] = np.random.default_rng(0).random(shown.shape) < 0.6, False, np.nan
    scores = widened(q) @ widened(k).T + (places - np.arange(7)[:, None]) * 0.01
    want = np.nan_to_num(average(np.where(shown, scores, -inf), v))
    np.testing.assert_allclose(compiled(workload, lanes_along)(q, k, v, shown, places), want, rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize(("dtype", "reason"), [("f16", "needs float32"), ("f64", "float64")])
def test_other_types_are_declined_with_a_reason(dtype, reason):
    (family,) = ts.resolve("host", only="attention-cpu").families
    assert reason in bind_family(family, load_workload(f"attention:1x2x8x8x8:{dtype}").func).table.verdict.reason


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("lanes_along", LAYOUTS)
def test_any_layout_and_rounded_scores_agree_with_numpy(lanes_along, is_transposed, dtype):
    rng = random.Random(f"{lanes_along} {is_transposed} {dtype}")
    sizes = rng.randint(2, 8), rng.randint(16, 90), 4 * rng.randint(1, 12), 4 * rng.randint(1, 12)
    assert_interleaved_computes(sizes, is_transposed, lanes_along, dtype, rng)


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", range(60))
def test_any_setting_of_a_random_spec_agrees_with_numpy(seed):
    rng, lanes_along = random.Random(seed), LAYOUTS[seed % 2]
    if lanes_along == "rows":
        group, queries, keys, size = (
            rng.randint(1, most) for most in (3, rng.choice([3, 90]), rng.choice([4, 120]), 40)
        )
    else:
        group, queries, keys, size = rng.randint(1, 4), rng.randint(1, 2), rng.randint(16, 120), 4 * rng.randint(1, 20)
    shared = rng.randint(1, 2)
    options = ["causal=1", f"window={rng.randint(1, 40)}", "cap=4", "alibi=1", "bias=1", "padding=1", "lengths=1"]
    chosen = ":".join([f"kv_heads={shared}", *rng.sample(options, rng.randint(0, 4))])
    spec = f"attention:{rng.randint(1, 4)}x{shared * group}x{queries}x{keys}x{size}:f32:{chosen}"
    target = rng.choice(["host", "llvm"])  # the second has vectors of four lanes
    assert_spec_computes(spec + rng.choice(["", "+residual"]), lanes_along, rng, target=target)


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("lanes_along", LAYOUTS)
def test_masks_hold_under_fast_math(lanes_along):
    spec = "attention:4x2x4x53x16:f32:kv_heads=1:causal=1:padding=1:lengths=1"
    assert_spec_computes(spec, lanes_along, numerics={"fast_math": True})


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        ("llvm -mtriple=x86_64-linux-gnu -mcpu=sapphirerapids", r"vfmadd\w+ps\s.*%zmm"),
        ("llvm -mtriple=x86_64-linux-gnu -mcpu=haswell", r"vfmadd\w+ps\s.*%ymm"),
        ("llvm -mtriple=aarch64-linux-gnu -mcpu=neoverse-n1", r"fmla\s+v\d+\.4s"),
    ],
)
def test_vectors_are_as_wide_as_the_target_has(target, instruction):
    space = ts.resolve(target, only="attention-cpu")
    ((_, lowered),) = drawn(space, load_workload("attention:1x2x192x192x64:f32:causal=1"), 1)
    assembly = space.backend.generate(lowered, space.target.tvm).inspect_source("asm")
    assert len(re.findall(instruction, assembly)) >= 24
    assert "gather" not in assembly
