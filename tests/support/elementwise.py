"""Elementwise functions that cross the kinds of expression with the element types, each with its NumPy twin."""

import numpy as np
from tvm import te, tirx

from tests.support.values import dtype_of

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
