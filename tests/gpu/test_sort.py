"""The rule `merge-sort` on the card."""

import numpy as np
import pytest

from tests.support.candidates import kernel_of
from tests.support.sorts import CASES, sort_of


@pytest.mark.parametrize("name", CASES)
def test_it_gives_the_stable_order(gpu, name):
    workload, family, arguments, expected = sort_of(name, gpu)
    ranked = [knobs for _, knobs in family.table.ranked]
    for knobs in (ranked[0], ranked[len(ranked) // 2], ranked[-1]):
        given = [each.copy() for each in arguments]
        kernel_of(gpu, workload, family.family, family.lower(family.candidate_for(knobs).recipe))(*given)
        np.testing.assert_array_equal(given[-1], expected, err_msg=str(knobs))
