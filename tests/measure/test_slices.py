"""The reference of a function with large intermediate tensors, which runs slice by slice."""

from functools import partialmethod

import numpy as np
import pytest
import tvm
from tvm import te, tirx
from tvm.script import tirx as T

import tunespace as ts
from tests.support.breadth import some_in_ci
from tunespace.graph.fallback import default_schedule
from tunespace.graph.lowering.stages import lower_kernel
from tunespace.kit import ir, ops
from tunespace.measure import reference
from tunespace.measure.inputs import make_inputs
from tunespace.space.limits import MAX_ELEMENTS, bytes_in, elements_in
from tunespace.workloads.slicing import in_slices
from tunespace.workloads.sources import load_workload


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def grouped_attention(batch=2, heads=4, groups=2, length=67, size=8, dtype="float32", causal=False):
    """Attention on parts of one projection, whose result is transposed and reshaped."""
    fused = ops.placeholder("fused", (batch, length, (heads + 2 * groups) * size), dtype)
    parts = ops.split(ops.reshape(fused, (batch, length, heads + 2 * groups, size)), 2, [heads, groups, groups])
    result = ops.attention(*(ops.permute(part, (0, 2, 1, 3)) for part in parts), is_causal=causal, scale=0.5)
    result = ops.reshape(ops.permute(result, (0, 2, 1, 3)), (batch, length, heads * size))

    def expected(x):
        q, k, v = np.split(x.reshape(batch, length, -1, size).swapaxes(1, 2), [heads, heads + groups], 1)
        k, v = (part.repeat(heads // groups, 1) for part in (k, v))
        scores = np.where(np.tri(length) if causal else True, q @ k.swapaxes(2, 3) * 0.5, -np.inf)
        return (softmax(scores) @ v).swapaxes(1, 2).reshape(batch, length, -1)

    return lower_kernel(ops.kernel_of(result, [fused]))[0], expected


def stepwise_attention(batch=2, heads=3, length=20, size=4):
    """A block for each step, with reshapes between [B*H, S, S] and [B, H, S, S], and a bias that all heads share."""
    q, k, v = (te.placeholder((batch * heads, length, size), name=name) for name in "qkv")
    d, j1, j2, j3 = te.reduce_axis((0, size)), *(te.reduce_axis((0, length)) for _ in range(3))
    flat, apart = (batch * heads, length, length), (batch, heads, length, length)
    product = te.compute(flat, lambda n, i, j: te.sum(q[n, i, d] * k[n, j, d], d), "product")
    bias = te.compute(apart[2:], lambda i, j: (i - j).astype("float32") * 0.1, "bias")
    scores = te.compute(
        apart, lambda b, h, i, j: tirx.Select(j <= i, product[b * heads + h, i, j] + bias[i, j], -1e30), "scores"
    )
    peak = te.compute(apart[:3], lambda b, h, i: te.max(scores[b, h, i, j1], j1), "peak")
    exp = te.compute(apart, lambda b, h, i, j: te.exp(scores[b, h, i, j] - peak[b, h, i]), "exp")
    total = te.compute(apart[:3], lambda b, h, i: te.sum(exp[b, h, i, j2], j2), "total")
    weights = te.compute(flat, lambda n, i, j: exp[n // heads, n % heads, i, j] / total[n // heads, n % heads, i], "p")
    out = te.compute(
        (batch, length, heads, size),
        lambda b, i, h, c: te.sum(weights[b * heads + h, i, j3] * v[b * heads + h, j3, c], j3),
        "out",
    )

    def expected(q, k, v):
        scores = q @ k.swapaxes(1, 2) + 0.1 * np.subtract.outer(np.arange(length), np.arange(length))
        scores = np.where(np.tri(length), scores, -np.inf)
        return (softmax(scores) @ v).reshape(batch, heads, length, size).swapaxes(1, 2)

    return te.create_prim_func([q, k, v, out]), expected


def reading(element, length=24):
    """The row sums of `element` of a large outer product."""
    x, k = te.placeholder((length,), name="x"), te.reduce_axis((0, length))
    outer = te.compute((length, length), lambda i, j: x[i] * x[j] + x[i], "outer")
    out = te.compute((length,), lambda i: te.sum(element(outer, i, k), k), "out")
    return te.create_prim_func([x, out])


def transposed():
    return reading(lambda outer, i, k: outer[k, i]), lambda x: (np.outer(x, x) + x[:, None]).sum(0)


def updated_in_place():
    """An intermediate and the result are both updated in place, which overlapping slices must not do twice."""

    @T.prim_func(s_tir=True)
    def func(x: T.Buffer((23,), "float32"), out: T.Buffer((23,), "float32")):
        outer = T.sblock_alloc_buffer((23, 23))
        for i, j in T.grid(23, 23):
            with T.sblock("outer"):
                vi, vj = T.axis.remap("SS", [i, j])
                outer[vi, vj] = x[vi] * x[vj]
        for i, j in T.grid(23, 23):
            with T.sblock("halve"):
                vi, vj = T.axis.remap("SS", [i, j])
                outer[vi, vj] = outer[vi, vj] * T.float32(0.5)
        for i in range(23):
            with T.sblock("start"):
                vi = T.axis.spatial(23, i)
                out[vi] = x[vi]
        for i, j in T.grid(23, 23):
            with T.sblock("add"):
                vi, vj = T.axis.remap("SR", [i, j])
                out[vi] = out[vi] + outer[vi, vj]

    return func, lambda x: x + 0.5 * x * x.sum()


def run_on_cpu(func, arguments):
    tensors = [tvm.runtime.tensor(argument) for argument in arguments]
    tvm.tirx.build(func, "llvm")(*tensors)
    arguments[-1][...] = tensors[-1].numpy()


def assert_right(monkeypatch, case, budget, target, schedule, run):
    monkeypatch.setattr(reference, "_CPU_SLICE_BYTES", budget)
    monkeypatch.setattr(reference, "_GPU_SLICE_BYTES", budget)
    monkeypatch.setattr(reference, "_LARGE_REDUCTION", 0)
    func, expected = case()
    workload = load_workload(func)
    scheduled, arguments = schedule(workload.func, target), make_inputs(workload, "normal")
    assert any(loop.loop_var.name == "slice" for loop in ir.find_all(scheduled, tirx.For))
    run(scheduled, arguments)
    np.testing.assert_allclose(arguments[-1], expected(*(x.astype(np.float64) for x in arguments[:-1])), atol=2e-5)


def wide(func, target):
    return reference.plainly_parallel(reference.widen_sums(func, "float64"), target)


# The budgets cut the batch, the heads as well, and the rows as well. The last slice of 67 rows overlaps.
CASES = [
    (stepwise_attention, 7_000),
    (stepwise_attention, 30_000),
    (stepwise_attention, 1),
    (grouped_attention, 40_000),
    (grouped_attention, 150_000),
    (grouped_attention, 300_000),
    (updated_in_place, 1_000),
    (transposed, 1_000),
    (grouped_attention, 1),
]


@pytest.mark.parametrize(("case", "budget"), some_in_ci(CASES, 3))
def test_slices_give_the_values_of_the_whole(monkeypatch, case, budget):
    assert_right(monkeypatch, case, budget, ts.resolve("host").target, wide, run_on_cpu)


@pytest.mark.parametrize(("case", "budget"), some_in_ci(CASES, len(CASES)))
def test_slices_give_the_values_of_the_whole_on_a_gpu(monkeypatch, pocl, case, budget):
    monkeypatch.setattr("tunespace.measure.factors._FEWEST_USES", 2)
    target = ts.resolve("opencl").target

    def run(func, arguments):
        pocl.run(tvm.IRModule({"main": func}), target, arguments)

    assert_right(monkeypatch, case, budget, target, wide, run)


def test_the_default_schedule_runs_in_slices(monkeypatch):
    assert_right(monkeypatch, transposed, 1_000, ts.resolve("host").target, default_schedule, run_on_cpu)


@pytest.mark.parametrize(
    "element",
    [
        lambda outer, i, k: outer[i, k] * outer[k, i],
        lambda outer, i, k: outer[i, k] * outer[(i + 1) % 24, k],
        lambda outer, i, k: outer[i, k] * outer[0, k],
        lambda outer, i, k: outer[i, k] * outer[23 - i, k],
    ],
)
def test_rows_that_read_other_rows_are_not_sliced(element):
    assert in_slices(load_workload(reading(element)).func, 100) is None


def test_a_result_that_overlapping_slices_would_update_twice_is_not_sliced():
    assert in_slices(updated_in_place()[0], 1_000) is None


def test_a_function_that_is_too_large_and_cannot_be_sliced_is_refused():
    with pytest.raises(ts.TunespaceError, match=r"outer has 4294967296 elements.*computed in slices"):
        load_workload(reading(lambda outer, i, k: outer[i, k] * outer[k, i], 1 << 16))


def test_schedule_rules_decline_a_function_whose_intermediates_are_too_large():
    func = reading(lambda outer, i, k: outer[i, k], 1 << 16)
    assert load_workload(func).operations == 3 * 2**32
    answers = ts.explain(func, "host", in_process=True).rules
    assert not any(answer.applied for answer in answers)
    assert any("too large for a schedule" in (answer.reason or "") for answer in answers)


@tvm.ir.instrument.pass_instrument
class Allocations:
    """The buffers that each host function allocates, after TVM has let some of them share storage."""

    def __init__(self):
        self.buffers = {}

    def run_before_pass(self, mod, info):
        for name in ("plain", "wide") if info.name.endswith("MakePackedAPI") else ():
            self.buffers[name] = [statement.buffer for statement in ir.find_all(mod[name], tirx.AllocBuffer)]


def test_the_reference_of_long_attention_takes_little_memory(nvcc, monkeypatch):
    space, allocations = ts.resolve("nvidia/nvidia-h100"), Allocations()
    workload = load_workload(grouped_attention(1, 16, 16, 16384, 128, "bfloat16", causal=True)[0])
    watched = partialmethod(tvm.transform.PassContext.__init__, instruments=[allocations])
    monkeypatch.setattr(tvm.transform.PassContext, "__init__", watched)
    reference.build_reference(workload, space.backend, space.target)
    for name in ("plain", "wide"):
        assert 8192 * 16384 <= max(map(elements_in, allocations.buffers[name])) <= MAX_ELEMENTS
        assert bytes_in(allocations.buffers[name]) < 3 << 30
