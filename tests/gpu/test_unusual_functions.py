"""Values on a real GPU for functions that are neither products nor row reductions."""

import pytest

import tunespace as ts
from tests.support import elementwise
from tests.support.irregular import IRREGULAR, assert_runs_right
from tunespace.workloads.sources import load_workload


@pytest.mark.parametrize("dtype", elementwise.DTYPES)
def test_each_kind_of_expression_on_each_type(gpu, dtype):
    elementwise.assert_expressions_compute(gpu, dtype)


@pytest.mark.parametrize("name", elementwise.WITH_BOOLEANS)
def test_masks_are_read_and_written_right(gpu, name):
    elementwise.assert_exact_with_booleans(ts.resolve("cuda", without="cutlass"), name)


@pytest.mark.parametrize("name", IRREGULAR)
def test_irregular_functions_tune(gpu, db, name):
    func, reference = IRREGULAR[name]
    kernel = ts.tune(func, gpu, trials=3, db=db, jobs=2).kernel
    assert_runs_right(load_workload(func), reference, lambda arguments: kernel(*arguments))
