"""Whatever stock TVM builds has a schedule here, or is declined with the reason."""

import re
import subprocess

import numpy as np
import pytest
from tvm import te, tirx
from tvm.script import tirx as T

import tunespace as ts
from tests.support import elementwise
from tests.support.candidates import drawn, kernel_of
from tests.support.irregular import IRREGULAR, assert_runs_right
from tunespace.operations.explain import explain
from tunespace.workloads.sources import load_workload

A100 = "nvidia/nvidia-a100"


@pytest.mark.parametrize("name", IRREGULAR)
def test_every_cpu_candidate_of_an_irregular_function_is_right(name):
    func, reference = IRREGULAR[name]
    space, workload = ts.resolve("host"), load_workload(func)
    candidates = list(drawn(space, workload, 2))
    assert candidates
    for family, lowered in candidates:
        kernel = kernel_of(space, workload, family, lowered)
        assert_runs_right(workload, reference, lambda arguments, kernel=kernel: kernel(*arguments))


@pytest.mark.parametrize("name", IRREGULAR)
def test_every_gpu_candidate_of_an_irregular_function_is_right(pocl, name):
    func, reference = IRREGULAR[name]
    space, workload = ts.resolve("opencl"), load_workload(func)
    candidates = list(drawn(space, workload, 1))
    assert candidates
    for _, lowered in candidates:
        assert_runs_right(
            workload, reference, lambda arguments, mod=lowered.mod: pocl.run(mod, space.target, arguments)
        )


@pytest.mark.parametrize("name", ["accumulate", "histogram"])
def test_an_irregular_function_passes_the_checker(db, name):
    func, reference = IRREGULAR[name]
    kernel = ts.tune(func, trials=1, db=db, jobs=1).kernel
    assert_runs_right(load_workload(func), reference, lambda arguments: kernel(*arguments))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int8", "int16"])
def test_each_kind_of_expression_on_a_narrow_type_compiles_for_cuda(nvcc, tmp_path, dtype):
    space, workload = ts.resolve(A100), load_workload(elementwise.function(dtype, elementwise.expressions(dtype)))
    _, lowered = next(drawn(space, workload, 1))
    (tmp_path / "k.cu").write_text(space.backend.generate(lowered, space.target.tvm).imports[0].inspect_source())
    done = subprocess.run([nvcc, "--ptx", "-arch=sm_80", "k.cu"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("spec", "target", "reason"),
    [("matmul:256x256x256:bf16", "cuda -arch=sm_75", "sm_80"), ("dense:64x64x64:e4m3", A100, "sm_89")],
)
def test_a_type_that_the_card_lacks_is_declined_by_every_family(spec, target, reason):
    explanation = explain(load_workload(spec), ts.resolve(target), samples=1, jobs=1)
    assert not any(family.size for family in explanation.families)
    assert all(reason in rule.reason for rule in explanation.rules if rule.block == "root")


@T.prim_func(s_tir=True)
def scripted(
    A: T.Buffer((128, 128), "float16"), B: T.Buffer((128, 128), "float16"), C: T.Buffer((128, 128), "float16")
):
    for a, b, c in T.grid(128, 128, 128):
        with T.sblock("C"):
            i, j, k = T.axis.remap("SSR", [a, b, c])
            with T.init():
                C[i, j] = T.float16(0)
            C[i, j] += A[i, k] * B[k, j]


def test_the_source_positions_of_a_script_stay_out_of_its_traces(nvcc):
    space, workload = ts.resolve("nvidia/geforce-rtx-3070", rule_set="classic-wmma"), load_workload(scripted)
    assert __file__ not in workload.text
    family, lowered = next(drawn(space, workload, 1))
    assert "mma_sync" in space.backend.build(lowered, family.context).source


@pytest.mark.parametrize("name", ["square", "product"])
def test_index_arithmetic_beyond_32_bits_stays_wide(db, name):
    size = tirx.const(70001, "int64")
    index = {"square": lambda i: i * i % 70001, "product": lambda i: i * 2654435761 // 65536 % 70001}[name]
    table = te.placeholder((size,))
    func = te.create_prim_func([table, te.compute((size,), lambda i: table[index(i)])])
    values, out = np.arange(70001, dtype="f4"), np.zeros(70001, "f4")
    ts.tune(func, trials=1, db=db, jobs=1).kernel(values, out)
    np.testing.assert_array_equal(out, values[index(np.arange(70001))])


@pytest.mark.parametrize("dtype", elementwise.DTYPES)
def test_each_kind_of_expression_on_each_type_on_a_cpu(dtype):
    elementwise.assert_expressions_compute(ts.resolve("host"), dtype)


@pytest.mark.parametrize("name", ["product", "row_sum", "column_sum", "above_the_sum"])
def test_masks_are_read_and_written_right_on_a_cpu(name):
    elementwise.assert_exact_with_booleans(ts.resolve("host"), name)


@pytest.mark.parametrize("name", elementwise.WITH_BOOLEANS)
def test_no_gpu_kernel_moves_a_vector_of_booleans(name):
    """TVM's type for one is `ushort4`, which is twice as wide as the booleans in memory."""
    space = ts.resolve(A100, without="cutlass")
    for family, lowered in drawn(space, load_workload(elementwise.WITH_BOOLEANS[name]()[0]), 1):
        source = space.backend.generate(lowered, space.target.tvm).imports[0].inspect_source()
        assert not re.search(r"\(ushort\d\*\)", source), family.name
