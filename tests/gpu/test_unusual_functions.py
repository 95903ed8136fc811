"""Values on a real GPU for functions that are neither products nor row reductions."""

import numpy as np
import pytest

import tunespace as ts
from tests.support import elementwise
from tests.support.candidates import drawn, kernel_of
from tests.support.irregular import IRREGULAR, assert_runs_right
from tests.support.values import dtype_of
from tunespace.workloads.sources import load_workload


@pytest.mark.parametrize("dtype", elementwise.DTYPES)
def test_each_kind_of_expression_on_each_type(gpu, dtype):
    expressions, inputs = elementwise.expressions(dtype), elementwise.inputs(dtype)
    workload = load_workload(elementwise.function(dtype, expressions))
    outputs = [np.zeros(tensor.shape, dtype_of(tensor.dtype)) for tensor in workload.parameters[2:]]
    kernel_of(gpu, workload, *next(drawn(gpu, workload, 1)))(*inputs, *outputs)
    exact = [values.astype("f8" if "float" in dtype else "i8") for values in inputs]
    for (name, (_, reference)), got in zip(expressions.items(), outputs, strict=True):
        np.testing.assert_allclose(got.astype("f8"), reference(*exact), rtol=1e-2, err_msg=name)


@pytest.mark.parametrize("name", IRREGULAR)
def test_irregular_functions_tune(gpu, db, name):
    func, reference = IRREGULAR[name]
    kernel = ts.tune(func, gpu, trials=3, db=db, jobs=2).kernel
    assert_runs_right(load_workload(func), reference, lambda arguments: kernel(*arguments))
