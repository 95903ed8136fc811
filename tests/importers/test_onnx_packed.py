"""Weights of fewer than 8 bits, and weights in blocks: they give ONNX Runtime's values, and stay packed."""

import numpy as np
import onnx
import pytest

import tunespace as ts
from tests.support.converted import with_default_schedules
from tests.support.quantized_models import Builder, assert_agrees
from tunespace.graph.sources import load_model


def matmul_n_bits(b, x, n, k, bits=4, block=32, zeros=None, has_bias=False, dtype="float32", **attributes):
    blocks = -(-k // block)
    zero_points = {
        None: "",
        "packed": b.codes("uint8", n, -(-blocks * bits // 8)),
        "float": b.normal(n, blocks, dtype=dtype) + 8,
    }[zeros]
    operands = [b.codes("uint8", n, blocks, block * bits // 8), b.scales(n, blocks, dtype=dtype), zero_points]
    operands += ["", b.normal(n, dtype=dtype)] * has_bias
    return b.node("MatMulNBits", x, *operands, K=k, N=n, bits=bits, block_size=block, **attributes)


def in_blocks(b, dtype, shape, axis, block, has_zeros=True):
    terms = [-(-size // block) if position == axis else size for position, size in enumerate(shape)]
    operands = [b.codes(dtype, *shape), b.scales(*terms), *[b.codes(dtype, *terms)] * has_zeros]
    return b.node("DequantizeLinear", *operands, axis=axis, block_size=block)


def test_matmul_n_bits_agrees_with_onnxruntime(tmp_path):
    b = Builder()
    x, ragged = b.input(b.normal(2, 3, 96), ["batch", 3, 96]), b.input(b.normal(70))
    model = b.model(
        matmul_n_bits(b, x, 21, 96),
        matmul_n_bits(b, x, 21, 96, zeros="packed", has_bias=True),
        matmul_n_bits(b, x, 21, 96, block=16, zeros="float"),
        matmul_n_bits(b, x, 21, 96, bits=8, zeros="packed"),
        matmul_n_bits(b, x, 21, 96, bits=2),
        matmul_n_bits(b, ragged, 21, 70, zeros="packed"),
    )
    assert_agrees(with_default_schedules(model, tmp_path), model, b.feed)


def test_dequantised_blocks_and_their_rows_agree_with_onnxruntime(tmp_path):
    b = Builder()
    ids, wild_ids = b.input(np.array([[8, -9, 3]])), b.input(np.array([[8, -9, 3]]))
    model = b.model(
        b.node("MatMul", b.input(b.normal(3, 40)), in_blocks(b, "int4", (40, 18), 0, 16)),
        b.node("Gather", in_blocks(b, "uint4", (9, 64), 1, 32), ids),
        b.node("Gather", in_blocks(b, "int4", (9, 35), 1, 16, has_zeros=False), ids),
        b.node("Gather", in_blocks(b, "int8", (9, 64), 1, 32), ids),
        b.node("GatherBlockQuantized", b.codes("int4", 9, 48), wild_ids, b.scales(9, 3), block_size=16),
        b.node("GatherBlockQuantized", b.codes("uint8", 9, 32), wild_ids, b.scales(9, 4), block_size=16),
        b.node(
            "GatherBlockQuantized", b.codes("uint8", 9, 24), ids, b.scales(9, 3), b.codes("uint8", 9, 2), block_size=16
        ),
    )
    assert_agrees(library := with_default_schedules(model, tmp_path), model, b.feed)
    rows = library(**b.feed | {wild_ids: np.array([[9, -10, 3]])})[4]
    assert rows.any(axis=-1).tolist() == [[False, False, True]]


def test_external_weights_stay_packed_and_are_checked_without_rounded_activations(tmp_path):
    b = Builder()
    table = in_blocks(b, "int4", (600, 256), 1, 32)
    rows = matmul_n_bits(b, b.node("Gather", table, b.input(np.array([5, 599]))), 256, 256, accuracy_level=4)
    model = b.model(b.node("Gemm", rows, table, transB=1))
    onnx.save(model, path := tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    program = load_model(path, ts.resolve()).program
    assert max(weight.count for weight in program.weights) == 600 * 256 // 2
    check = ts.export(path, tmp_path / "m.so", db=tmp_path / "store.db").check
    assert (check.is_checked, check.reason) == (True, "")


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (lambda b, x: matmul_n_bits(b, x, 8, 32, bits=3), "its codes have 3 bits"),
        (lambda b, x: matmul_n_bits(b, x, 8, 32, block=24), "its block_size is 24"),
        (lambda b, x: matmul_n_bits(b, x, 8, 32, weight_prepacked=1), "weight_prepacked is not supported"),
        (lambda b, x: matmul_n_bits(b, x, 8, 64), "32 and 64 must be equal"),
        (
            lambda b, x: b.node(
                "MatMulNBits", x, b.codes("uint8", 8, 16), b.scales(8), "", np.zeros(32, "i4"), K=32, N=8, block_size=32
            ),
            "g_idx is not supported",
        ),
        (lambda b, x: b.node("QuantizeLinear", x, b.scales(), b.codes("int4")), "has the type int4"),
    ],
)
def test_what_is_not_read_is_refused_by_name(node, message):
    b = Builder()
    with pytest.raises(ts.TunespaceError, match=message):
        ts.list_tasks(b.model(node(b, b.input(b.normal(2, 32)))))
