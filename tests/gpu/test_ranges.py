"""Kernels that take their sizes at run time, on the GPU."""

import numpy as np
import pytest

import tunespace as ts
from tests.conftest import require_torch
from tests.support.models import flattened_attention, normal, onnxruntime_result

torch = require_torch()

from tests.support import ranged  # noqa: E402

SIZES = {"short": (1, [16, 32]), "long": ([1, 3], [384, 512])}
PRODUCTS = [name for name in ranged.BODIES if "product" in name or name == "convolution"]


@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize("name", ranged.BODIES)
def test_each_family_is_right_across_a_range(gpu, name, sizes):
    count = 5 if name in PRODUCTS or "attention" in name else 2
    assert ranged.assert_serves_its_ranges(name, gpu, *SIZES[sizes], count, torch.float16)


@pytest.mark.parametrize("name", PRODUCTS)
def test_float32_products_are_right_across_a_range(gpu, name):
    assert ranged.assert_serves_its_ranges(name, gpu, *SIZES["long"], 2, only="simt_tiling/gemm")


@pytest.mark.parametrize("name", ["rows of a product", "causal attention", "rotary embedding", "last row"])
def test_a_library_agrees_with_pytorch_at_every_size(gpu, tmp_path, db, name):
    module, program = ranged.exported(name, torch.bfloat16)
    done = ts.export(program, tmp_path / "lib.so", gpu, dims={"x.0": 2, "x.1": "40..128"}, db=db)
    assert not [fallback for fallback in done.fallbacks if "at run time" in fallback.reason]
    run = ts.load(tmp_path / "lib.so")
    for length in range(37, 132):
        x, keep = ranged.inputs_of(2, length, torch.bfloat16)
        want = module.float()(x.float(), keep)
        torch.testing.assert_close(run(x.cuda(), keep.cuda()).cpu().float(), want, atol=0.05, rtol=0.03)


def test_sizes_inside_and_outside_a_range_are_right_where_indices_are_divided_by_a_size(gpu, tmp_path, db):
    done = ts.export(flattened_attention("float16"), tmp_path / "lib.so", gpu, dims={"B": 2, "N": "17..32"}, db=db)
    run = ts.load(done.path)
    for batch, length in ((2, 23), (1, 1), (3, 7), (2, 37)):
        shapes = (batch, 4, length, 16), (batch, 4, 16, length), (batch, 4, length, 16)
        inputs = [normal(*shape).astype("float16") for shape in shapes]
        want = onnxruntime_result(flattened_attention(), *(each.astype("float32") for each in inputs))
        np.testing.assert_allclose(run(*inputs), want, atol=1e-2)
