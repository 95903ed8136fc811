"""Elementwise functions that cross the kinds of expression with the element types, each with its NumPy twin."""

import numpy as np
from tvm import te, tirx, topi

from tests.support.candidates import drawn, kernel_of
from tests.support.cases import product
from tests.support.values import dtype_of
from tunespace.workloads.sources import load_workload

DTYPES = ("float16", "bfloat16", "float32", "float64", "int8", "uint8", "int16", "int32", "int64")


def _choices(c):
    return {
        "select": (lambda x, y: tirx.Select(x > c(0), x, y * c(2)), lambda x, y: np.where(x > 0, x, y * 2)),
        "branch": (lambda x, y: tirx.if_then_else(x > y, x, y + c(1)), lambda x, y: np.where(x > y, x, y + 1)),
        "compare": (lambda x, y: x < y, lambda x, y: x < y),
        "mask": (lambda x, y: (x < y).astype(c(0).ty.dtype) * y, lambda x, y: (x < y) * y),
        "and": (
            lambda x, y: tirx.Select(tirx.all(x > c(1), y > c(1)), x, y),
            lambda x, y: np.where((x > 1) & (y > 1), x, y),
        ),
        "not": (lambda x, y: tirx.Select(tirx.Not(x > y), x, y), np.minimum),
        "clamp": (lambda x, y: tirx.min(tirx.max(x, c(1)), y), lambda x, y: np.minimum(np.maximum(x, 1), y)),
        "arithmetic": (lambda x, y: x * y + c(3), lambda x, y: x * y + 3),
        "offset": (lambda x, y: (x + c(3)).astype("float16"), lambda x, y: x + 3),
        "absolute": (lambda x, y: tirx.abs(x) + y, lambda x, y: abs(x) + y),
    }


_FLOAT_ONLY = {
    "exp": (lambda x, y: tirx.exp(x) + y, lambda x, y: np.exp(x) + y),
    "floor": (lambda x, y: tirx.floor(x) + y, lambda x, y: np.floor(x) + y),
    "is_nan": (lambda x, y: tirx.Select(tirx.isnan(x), y, x), lambda x, y: x),
    "to_int16": (lambda x, y: (x + y).astype("int16"), lambda x, y: x + y),
    "to_int8": (lambda x, y: (x + y).astype("int8"), lambda x, y: x + y),
    "to_float64": (lambda x, y: (x + y).astype("float64"), lambda x, y: x + y),
}
_INTEGER_ONLY = {
    "divide": (lambda x, y: x // y + x % y, lambda x, y: x // y + x % y),
    "bits": (lambda x, y: (x & y) ^ (y >> y), lambda x, y: (x & y) ^ (y >> y)),
    "to_float16": (lambda x, y: (x + y).astype("float16"), lambda x, y: x + y),
}


def expressions(dtype):
    found = _choices(lambda value: tirx.const(value, dtype)) | (_FLOAT_ONLY if "float" in dtype else _INTEGER_ONLY)
    return {name: pair for name, pair in found.items() if (name, dtype) != ("is_nan", "bfloat16")}  # TVM has none


def function(dtype, names, shape=(64, 1024)):
    """A function of two inputs, with one output for each named expression."""
    x, y = te.placeholder(shape, dtype, "x"), te.placeholder(shape, dtype, "y")

    def output(name):
        return te.compute(
            shape, lambda i, j: expressions(dtype)[name][0](x[i, j].asobject(), y[i, j].asobject()), f"out_{name}"
        )

    return te.create_prim_func([x, y, *map(output, names)])


def inputs(dtype, shape=(64, 1024)):
    """Small whole numbers, on which every type computes alike. The second input is positive."""
    rng = np.random.default_rng(0)
    x, y = rng.integers(0 if dtype == "uint8" else -4, 5, shape), rng.integers(1, 5, shape)
    return x.astype(dtype_of(dtype)), y.astype(dtype_of(dtype))


def _masked_product(dtype):
    a, b, sums = product(128, 128, 128, dtype, "float32", dense=True)
    mask = te.placeholder(sums.shape, "bool", "mask")
    kept = te.compute(sums.shape, lambda i, j: tirx.Select(mask[i, j].asobject(), sums[i, j], 0.0) > 0.5, "kept")
    return te.create_prim_func([a, b, mask, kept]), lambda a, b, mask: np.where(mask, a @ b.T, 0) > 0.5


def _masked_sum(axis):
    x, mask = te.placeholder((256, 1024), "float32", "x"), te.placeholder((256, 1024), "bool", "mask")
    kept = te.compute(x.shape, lambda i, j: tirx.Select(mask[i, j].asobject(), x[i, j], 0.0), "kept")
    return te.create_prim_func([x, mask, topi.sum(kept, axis)]), lambda x, mask: np.where(mask, x, 0).sum(axis)


def _above_the_sum():
    x = te.placeholder((256, 1024), "float32", "x")
    sums = topi.sum(x, 1)
    above = te.compute(x.shape, lambda i, j: x[i, j] * 16 > sums[i], "above")
    return te.create_prim_func([x, above]), lambda x: x * 16 > x.sum(1, keepdims=True)


WITH_BOOLEANS = {
    "half_product": lambda: _masked_product("float16"),
    "product": lambda: _masked_product("float32"),
    "row_sum": lambda: _masked_sum(1),
    "column_sum": lambda: _masked_sum(0),
    "above_the_sum": _above_the_sum,
}
"""Products and reductions that read a mask or write one."""


def assert_exact_with_booleans(space, name):
    """Every family's first candidate, on small whole numbers, whose sums are exact in any order."""
    func, reference = WITH_BOOLEANS[name]()
    workload, rng = load_workload(func), np.random.default_rng(0)
    for family, lowered in drawn(space, workload, 1):
        *operands, out = (rng.integers(-1, 2, tensor.shape).astype(tensor.dtype) for tensor in workload.parameters)
        kernel_of(space, workload, family, lowered)(*operands, out)
        np.testing.assert_array_equal(out, reference(*operands), err_msg=family.name)


def assert_expressions_compute(space, dtype):
    named, operands = expressions(dtype), inputs(dtype)
    workload = load_workload(function(dtype, named))
    outputs = [np.zeros(tensor.shape, dtype_of(tensor.dtype)) for tensor in workload.parameters[2:]]
    kernel_of(space, workload, *next(drawn(space, workload, 1)))(*operands, *outputs)
    exact = [values.astype("f8" if "float" in dtype else "i8") for values in operands]
    for (name, (_, reference)), got in zip(named.items(), outputs, strict=True):
        np.testing.assert_allclose(got.astype("f8"), reference(*exact), rtol=1e-2, err_msg=name)
