import numpy as np
import pytest
from tvm import te, tirx

from tunespace.measure.inputs import make_inputs
from tunespace.workloads.sources import load_workload

KEYS = 2048


def drawn(is_kept, batch=6, style="normal", dtype="int32"):
    """The values that the input `n` gets in a function that keeps the elements where `is_kept(n, b, i, j)` holds."""
    x, n = te.placeholder((batch, 4, KEYS), name="x"), te.placeholder((batch,), dtype, "n")
    is_kept = is_kept(n)
    out = te.compute(x.shape, lambda b, i, j: tirx.Select(is_kept(b, i, j), x[b, i, j], 0.0))
    return make_inputs(load_workload(te.create_prim_func([x, n, out])), style)[1]


def below(n):
    return lambda b, i, j: j < n[b]


def through_blocks(n):
    last = te.compute(n.shape, lambda b: n[b].astype("int64") - 1)
    position = te.compute((KEYS,), lambda j: j.astype("int64"))
    return lambda b, i, j: position[j] <= last[b] + i


@pytest.mark.parametrize(
    "is_kept",
    [
        below,
        lambda n: lambda b, i, j: j <= i + n[b],
        lambda n: lambda b, i, j: n[b].astype("float32") > j.astype("float32"),
        through_blocks,
    ],
)
def test_lengths_are_drawn_from_the_whole_axis(is_kept):
    lengths = np.sort(drawn(is_kept))
    assert len(set(lengths)) == 6
    assert 1 <= lengths[0] < KEYS // 4
    assert lengths[-1] == KEYS


def test_a_single_length_is_nearly_full_in_one_style_and_full_in_the_others():
    assert 0.9 * KEYS < drawn(below, 1)[0] < KEYS == drawn(below, 1, "sparse")[0]


def test_a_scalar_length_is_large():
    x, n = te.placeholder((KEYS,), name="x"), te.var("n", "int32")
    out = te.compute(x.shape, lambda j: tirx.Select(j < n, x[j], 0.0))
    assert make_inputs(load_workload(te.create_prim_func([x, n, out])), "normal")[1] > 0.9 * KEYS


def test_a_length_stays_within_its_type():
    assert drawn(lambda n: lambda b, i, j: j < n[b].astype("int32"), dtype="int8").max() == 127


def test_an_integer_that_is_compared_with_no_position_stays_small():
    assert np.abs(drawn(lambda n: lambda b, i, j: tirx.all(n[b] > 3, j < 7))).max() < 100
