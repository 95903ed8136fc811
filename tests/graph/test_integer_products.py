"""Products of quantised tensors reach the rules in 8 bits, and give what ONNX's own evaluator does."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import tunespace as ts
from tests.support.converted import unchecked, with_default_schedules
from tests.support.models import parsed
from tests.support.quantized_models import Builder
from tunespace import kit
from tunespace.graph.sources import load_model


def operand_types(model):
    """For each task that is a product, the types of the two values that it multiplies."""
    tasks = [task for task in ts.list_tasks(model).tasks if "matmul" in task.name or "conv" in task.name]
    problems = [kit.find_gemm(task.workload.func, padding=True, dilation=True) for task in tasks]
    return [kit.ir.dtype_of(view.value) for problem in problems for view in (problem.a, problem.b)]


def assert_agrees(library, model, feed):
    """The evaluator is NumPy alone. ONNX Runtime lacks some of these forms, and saturates on some processors."""
    for output, ours, theirs in zip(
        model.graph.output, library(**feed), ReferenceEvaluator(model).run(None, feed), strict=True
    ):
        allowed = 1e-5 * np.abs(theirs).max() if theirs.dtype.kind == "f" else 0
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=allowed, strict=True, err_msg=output.name)


def dequantized(b, codes, axis=None, is_input=False):
    shape = () if axis is None else (codes.shape[axis],)
    source = b.input(codes) if is_input else codes
    return b.node("DequantizeLinear", source, b.scales(*shape), b.codes(codes.dtype.name, *shape), axis=axis or 0)


def matrix_products(b):
    a, scale = b.input(b.codes("uint8", 2, 5, 24)), b.scales()
    zero, known_zero, weight = b.input(b.codes("uint8")), b.codes("uint8"), b.codes("int8", 24, 20)
    return [
        b.node("MatMulInteger", a, b.codes("int8", 24, 300), zero, b.codes("int8", 300)),
        b.node("MatMulInteger", a, b.input(b.codes("uint8", 2, 24, 7)), zero, b.input(b.codes("uint8"))),
        b.node("QLinearMatMul", a, scale, known_zero, weight, scale, b.codes("int8"), 20 * scale, known_zero),
        b.node("MatMul", dequantized(b, b.codes("int8", 5, 24), 0, True), dequantized(b, weight, 1)),
        b.node(
            "Gemm",
            dequantized(b, b.codes("uint8", 24, 6), None, True),
            dequantized(b, b.codes("uint8", 19, 24), 0),
            b.normal(19),
            transA=1,
            transB=1,
            alpha=0.5,
        ),
    ]


def convolutions(b):
    image, zero, scale = b.input(b.codes("uint8", 1, 15, 7, 6)), b.codes("uint8"), b.scales()
    weight, no_zeros = b.codes("int8", 12, 15, 3, 3), np.zeros(12, "int8")
    bias = b.codes("int16", 12).astype("int32")
    return [
        b.node("ConvInteger", image, weight, b.input(zero), b.codes("int8"), pads=[1, 0, 2, 1], strides=[2, 1]),
        b.node("QLinearConv", image, scale, zero, weight, scale, no_zeros[0], 40 * scale, zero, bias, pads=[1] * 4),
        b.node(
            "Conv",
            dequantized(b, b.codes("int8", 2, 16, 8, 7), None, True),
            dequantized(b, b.codes("int8", 12, 8, 3, 2), 0),
            b.normal(12),
            group=2,
            dilations=[2, 1],
            pads=[2, 1, 1, 1],
        ),
        b.node(
            "Conv",
            b.node("DequantizeLinear", image, scale),
            dequantized(b, b.codes("uint8", 30, 1, 3, 3), 0),
            group=15,
            pads=[1] * 4,
        ),
    ]


@pytest.mark.parametrize("nodes", [matrix_products, convolutions])
def test_zero_points_padding_and_scales_are_exact_in_eight_bits(nodes, tmp_path):
    model = (b := Builder()).model(*(outputs := nodes(b)))
    assert len(types := operand_types(model)) == 2 * len(outputs)
    assert set(types) == {"int8", "uint8"}
    assert_agrees(with_default_schedules(model, tmp_path), model, b.feed)


def test_a_weights_sums_are_computed_at_export():
    b = Builder()
    product = b.node("MatMulInteger", b.input(b.codes("uint8", 4, 8)), b.codes("int8", 8, 2000), b.codes("uint8"))
    assert len(ts.list_tasks(b.model(product)).tasks) == 1


def scaled_along_the_sum(b):
    return dequantized(b, b.codes("uint8", 3, 24), 1, True), dequantized(b, b.codes("int8", 24, 20))


def too_long(b):
    return dequantized(b, b.codes("uint8", 2, 33026), None, True), dequantized(b, b.codes("int8", 33026, 2))


def in_sixteen_bits(b):
    codes = b.input(b.codes("uint8", 3, 24)), b.codes("int8", 24, 20)
    return [b.node("DequantizeLinear", each, b.scales(dtype="float16")) for each in codes]


def in_four_bits(b):
    return dequantized(b, b.codes("uint8", 3, 64), None, True), dequantized(b, b.codes("int4", 64, 300))


@pytest.mark.parametrize(
    ("operands", "reason"),
    [
        (scaled_along_the_sum, "changes along the sum"),
        (too_long, "could overflow int32"),
        (in_sixteen_bits, "rounded to float16"),
        (in_four_bits, "stays packed"),
    ],
)
def test_a_product_that_would_change_is_left_with_a_reason(operands, reason):
    b = Builder()
    decisions = load_model(b.model(b.node("MatMul", *operands(b))), ts.resolve()).decisions
    (decision,) = (each for each in decisions if each.graph_pass == "integer-products")
    assert not decision.applied
    assert reason in decision.reason


def test_dynamic_quantisation_finds_the_range_whatever_the_signs(tmp_path):
    model = parsed("g (float[3,50] x) => (uint8[3,50] q, float s, uint8 z) { q, s, z = DynamicQuantizeLinear(x) }")
    library, x = unchecked(model, tmp_path), Builder().normal(3, 50)
    for values in (x, np.abs(x), -np.abs(x)):
        assert_agrees(library, model, {"x": values})
    for x[1, 7] in (np.nan, -np.nan):
        assert np.isnan(library(x)[1])
