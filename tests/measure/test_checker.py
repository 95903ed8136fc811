import numpy as np
import pytest
import tvm
from tvm import te, tirx

import tunespace as ts
from tunespace.api import Context
from tunespace.measure.checker import Checker
from tunespace.measure.reference import build_reference
from tunespace.workloads import load_workload


def first_error(workload, compute):
    """What the checker says of a kernel that NumPy's `compute` stands in for."""
    workload, space = load_workload(workload), ts.resolve("host")
    reference = build_reference(workload, space.backend, space.target)

    def kernel(*arguments):
        *inputs, out = arguments
        out.copyfrom(compute(*(x.numpy() for x in inputs), out.numpy()).astype(out.numpy().dtype))

    return Checker(workload, reference.load(), tvm.cpu(), Context(space.target)).first_error(kernel)


def wide(x):
    return x.astype(np.float64)


def test_a_wider_sum_in_another_order_is_right():
    assert first_error("matmul:16x16x8192:f16:f16", lambda a, b, _: wide(a) @ wide(b)) is None


def test_a_term_dropped_from_a_long_half_precision_sum_is_caught():
    error = first_error("matmul:64x64x8192:f16:f16", lambda a, b, _: wide(a[:, :-1]) @ wide(b[:-1]))
    assert error.endswith("on small integer inputs")


def test_one_wrong_element_is_named():
    def compute(a, b, _):
        c = a @ b
        c[5, 7] += 0.01
        return c

    assert first_error("matmul:16x16x16:f32", compute).startswith("C[5, 7] is ")


@pytest.mark.parametrize("dtype", ["f32", "i8"])
def test_an_unwritten_element_is_caught(dtype):
    def compute(a, b, out):
        out.ravel()[:-1] = (wide(a) @ wide(b)).ravel()[:-1]
        return out

    assert first_error(f"matmul:4x4x4:{dtype}", compute).startswith("C[3, 3] is ")


def test_lower_precision_than_the_workloads_is_caught():
    assert first_error("matmul:32x32x64:f32", lambda a, b, _: wide(a.astype("e")) @ wide(b.astype("e"))) is not None


def test_nan_everywhere_does_not_pass_for_a_sum_of_logarithms():
    x, k = te.placeholder((4, 64)), te.reduce_axis((0, 64))
    func = te.create_prim_func([x, te.compute((4,), lambda i: te.sum(tirx.log(x[i, k]), k))])
    with np.errstate(all="ignore"):
        assert first_error(func, lambda x, _: np.log(wide(x)).sum(1)) is None
    assert first_error(func, lambda x, out: np.full_like(out, np.nan)) is not None


def test_indices_stay_inside_the_table_that_they_gather_from():
    table, at = te.placeholder((5,)), te.placeholder((100,), "int32")
    func = te.create_prim_func([table, at, te.compute((100,), lambda i: table[at[i]])])
    assert first_error(func, lambda table, at, _: table[at]) is None
