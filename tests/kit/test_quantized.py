"""Recognising quantised weights, whatever their layout, and what fusion then leaves inside a product."""

import numpy as np
import pytest
import tvm
from tvm import te

import tunespace as ts
from tests.conftest import require_torch
from tests.support.mlc import mlc_product
from tunespace import api, kit
from tunespace.graph.sources import load_model
from tunespace.kit import ops
from tunespace.measure.inputs import make_inputs
from tunespace.measure.preparing import prepare
from tunespace.workloads.sources import load_workload

torch = require_torch()

from tests.support.quantized import exported_layer, normalised_block  # noqa: E402

H100 = "nvidia/nvidia-h100"


def computed(gemm, value, constants):
    """An expression of the column and the depth, at every point."""
    column, depth = gemm.column.var, gemm.depth.var

    def element(i, j):
        return kit.ir.substitute([value], {column: i, depth: j})[0].astype("float32")

    preparation = api.Preparation.of(gemm.parameters, gemm.weight.tensor, gemm.extents[1:], element)
    return prepare(preparation, [ops.contents_of(constants[position]) for position in preparation.sources])


@pytest.mark.parametrize(
    ("layout", "bits", "group", "is_in_order"),
    [
        ("gptq", 4, 64, False),
        ("awq", 4, 64, False),
        ("nibbles", 4, 64, True),
        ("nf4", 4, 64, False),
        ("mxfp4", 4, 32, True),
        ("bytes", 8, 256, True),
    ],
)
def test_a_layout_is_one_task_whose_parts_give_its_weights_again(layout, bits, group, is_in_order):
    layer, _, program = exported_layer(layout, 3, 72, 256, group, torch.float16)
    model = load_model(program, ts.resolve(H100))
    ((_, kernel),), (function,) = model.program.calls, model.functions
    gemm = kit.find_quantized_gemm(function.variants[0].workload.func)
    weight = gemm.weight
    assert (gemm.extents, weight.bits, gemm.group_size, weight.is_in_order) == ((3, 72, 256), bits, group, is_in_order)

    whole = kit.ir.substitute([weight.value], {**weight.terms, weight.code: weight.stored_code})
    whole = kit.ir.substitute(whole, {weight.group.var: gemm.depth.var // group})[0]
    np.testing.assert_array_equal(computed(gemm, whole, kernel.inputs), layer.decoded().float())
    words = prepare(weight.packing, [ops.contents_of(kernel.inputs[position]) for position in weight.packing.sources])
    codes = words[..., None] >> np.arange(0, 32, bits, dtype="uint32") & (2**bits - 1)
    np.testing.assert_array_equal(codes.reshape(72, 256), computed(gemm, weight.stored_code, kernel.inputs))


def test_the_codes_of_a_function_without_constants_are_read_where_they_lie():
    gemm = kit.find_quantized_gemm(load_workload(mlc_product(5, 16, 64)).func)
    assert (gemm.extents, gemm.group_size, gemm.weight.is_in_order, gemm.weight.packing) == (
        (5, 16, 64),
        32,
        True,
        None,
    )


def product_with(weight):
    x, k = te.placeholder((2, 64), name="x"), te.reduce_axis((0, 64))
    packed, scales = te.placeholder((8, 32), "uint8", "packed"), te.placeholder((8, 64), name="scales")
    y = te.compute((2, 8), lambda i, j: te.sum(x[i, k] * weight(packed[j, k // 2].asobject(), scales, j, k), k))
    return load_workload(te.create_prim_func([x, packed, scales, y])).func


def test_what_only_looks_like_codes_in_order_is_told_apart():
    def nibble(byte, k):
        return (byte >> (k % 2 * 4).astype("uint8")) & 15

    swapped = product_with(lambda byte, scales, j, k: nibble(byte, k + 1).astype("float32") * scales[j, 0])
    assert not kit.find_quantized_gemm(swapped).weight.is_in_order
    assert not kit.find_quantized_gemm(product_with(lambda byte, scales, j, k: nibble(byte, k) * scales[j, k]))
    assert not kit.find_quantized_gemm(product_with(lambda byte, _, j, k: (nibble(byte, k) + k).astype("float32") * 2))
    looked_up = product_with(lambda byte, scales, j, k: scales[0, nibble(byte, k).astype("int32")].asobject())
    assert kit.find_quantized_gemm(looked_up).weight.is_in_order
    wrapping = tvm.tirx.Sub(tvm.ir.Var("byte", "uint8") & 15, tvm.tirx.const(8, "uint8"))
    assert kit.span_of(wrapping) == (0, 255)


@pytest.mark.parametrize(("layout", "rows", "tasks"), [("", 1, 2), ("gptq", 4, 2), ("gptq", 32, 4)])
def test_a_few_rows_are_normalised_and_gated_inside_their_products(layout, rows, tasks):
    program = torch.export.export(normalised_block(layout, torch.float16), (torch.zeros(1, rows, 256).half(),))
    assert len(ts.list_tasks(program, H100).tasks) == tasks


def test_a_weight_is_decoded_first_where_no_rule_takes_the_whole():
    space = ts.resolve(H100, without="quantized")
    tasks = ts.list_tasks(exported_layer("awq", 3, 72, 256, 64, torch.float16)[2], space).tasks
    assert [bool(kit.find_gemm(task.workload.func)) for task in tasks] == [False, True]


def test_the_checker_sets_every_bit_of_packed_codes():
    _, words, _, zeros, _ = make_inputs(load_workload("dense:1x64x256:f16:weights=u4:group=32"), "normal")
    assert len(np.unique(words >> 28)) == len(np.unique(zeros & 15)) == 16


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("f16:weights=i3", 'weights must be one of i4, u4, i8, u8, not "i3"'),
        ("f16:weights=4", "weights must be a word"),
        ("f16:weights=i4:group=48", "K must be a multiple of the group, 48"),
        ("f16:group=32", "also give their type"),
        ("i8:weights=i4", "need activations that are floats"),
    ],
)
def test_a_spec_with_impossible_weights_is_refused(options, message):
    with pytest.raises(ts.TunespaceError, match=message):
        load_workload(f"dense:1x8x64:{options}")
