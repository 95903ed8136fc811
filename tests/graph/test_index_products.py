"""Floats that come from an index, and are scaled by a number that is known only when the kernel runs."""

import pytest
from tvm import s_tir, te

import tunespace as ts
from tests.conftest import require_torch
from tunespace.api import Binary, Lowered

torch = require_torch()

from tests.support.ramps import assert_a_kernel_computes_a_ramp, assert_ramps_agree  # noqa: E402


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_ramp_over_a_dynamic_length_agrees_with_eager(tmp_path, dtype):
    assert_ramps_agree(tmp_path, dtype)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float64"])
def test_a_kernel_computes_a_ramp_in_each_float_type(dtype):
    assert_a_kernel_computes_a_ramp(dtype)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_vectorised_ramp_compiles_for_a_gpu(nvcc, dtype):
    scale, space = te.var("scale", dtype), ts.resolve("nvidia/nvidia-h100")
    y = te.compute((256,), lambda i: (i.astype(dtype) / scale + 1) * (i.astype(dtype) / scale), "y")
    z = te.compute((256,), lambda i: y[i] + scale * i.astype(dtype), "z")
    sch = s_tir.Schedule(te.create_prim_func([scale, y, z]))
    for name, lanes in (("y", 1), ("z", 4)):
        threads, vector = sch.split(*sch.get_loops(sch.get_sblock(name)), [None, lanes])
        sch.bind(threads, "threadIdx.x")
        sch.vectorize(vector)
    assert isinstance(space.backend.build(Lowered(sch.mod), space.context), Binary)
