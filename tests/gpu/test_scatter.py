"""The rules `ordered-scatter` and `sorted-scatter` on the card."""

import numpy as np
import pytest

from tests.support.candidates import kernel_of
from tests.support.scatters import CASES, WHOLE_ROWS, scatter_of


@pytest.mark.parametrize(
    ("name", "suffix"), [*((name, "scatter") for name in WHOLE_ROWS), *((name, "sorted-scatter") for name in CASES)]
)
def test_it_gives_the_bits_of_a_serial_loop(gpu, name, suffix):
    workload, family, arguments, expected = scatter_of(name, gpu, suffix)
    ranked = [knobs for _, knobs in family.table.ranked]
    for knobs in (ranked[0], ranked[len(ranked) // 2], ranked[-1]):
        given = [each.copy() for each in arguments]
        kernel_of(gpu, workload, family.family, family.lower(family.candidate_for(knobs).recipe))(*given)
        np.testing.assert_array_equal(given[-1], expected, err_msg=str(knobs))
