"""Every form of the Hopper plugin reads and writes the right elements. NumPy stands in for the card."""

from dataclasses import replace

import numpy as np
import pytest

import tunespace as ts
from tests.support import hopper
from tests.support.convolutions import Convolution, random_convolution
from tests.support.hopper_forms import sums_of
from tests.support.specs import reference_for
from tests.support.values import arguments_for, widened
from tunespace.api import Declined
from tunespace.workloads.sources import load_workload

TOO_MANY_DIMENSIONS = 81  # the seed of a grouped, transposed convolution of volumes


@pytest.fixture(scope="module")
def forms_of():
    (family,) = ts.resolve("nvidia/nvidia-h100", only="hopper_wgmma").families
    return lambda source: family.anchor.match(load_workload(source).func, family.context)


def assert_forms_compute(forms_of, source, reference):
    """All inputs but the two operands are zero, so an epilogue that only adds changes nothing."""
    forms = forms_of(source)
    assert not isinstance(forms, Declined), forms.reason
    inputs = [widened(x) * (i < 2) for i, x in enumerate(arguments_for(load_workload(source))[:-1])]
    for name, form in forms.items():
        np.testing.assert_allclose(sums_of(form, inputs), reference(*inputs), atol=1e-9, err_msg=name)


@pytest.mark.parametrize(
    "seed", [*range(8), *(pytest.param(i, marks=[pytest.mark.slow, pytest.mark.exhaustive]) for i in range(8, 100))]
)
def test_convolutions_of_every_kind_and_layout(forms_of, seed):
    convolution = random_convolution(seed)
    if seed == TOO_MANY_DIMENSIONS:
        convolution = replace(convolution, groups=1)
    assert_forms_compute(forms_of, convolution.func(), convolution.reference)


@pytest.mark.parametrize("seed", range(3))
def test_gradients_and_unaligned_rows(forms_of, seed):
    spec = hopper.random_gradient(seed)
    assert_forms_compute(forms_of, spec, reference_for(spec))


@pytest.mark.parametrize("name", ["sliced_operands", "heads_in_and_out", "broadcast_both_ways"])
def test_views_of_larger_tensors(forms_of, name):
    assert_forms_compute(forms_of, *hopper.WRITTEN_OUT[name]())


@pytest.mark.parametrize(("start", "columns", "by_tma"), [(32, 72, True), (32, 50, False), (4, 72, False)])
def test_a_slice_of_the_output_keeps_tma_where_it_is_aligned(forms_of, start, columns, by_tma):
    func, reference = hopper.into_a_slice(start, columns)
    assert_forms_compute(forms_of, func, reference)
    assert (forms_of(func)["matrix"].out is not None) == by_tma


def test_only_an_operand_that_tma_cannot_address_is_copied(forms_of):
    form = forms_of(hopper.WRITTEN_OUT["sliced_operands"]()[0])["matrix"]
    assert [packing.original.source.name for packing in form.packings] == ["B"]


def test_a_transposed_convolution_multiplies_no_inserted_zero(forms_of):
    form = forms_of("conv2d_transpose:2x8x8x64x64x3x3:f16:stride=2:extra=1")["window"]
    assert (form.extents[0], form.mean_k_steps) == (4, 9 / 4)


def test_a_constant_weight_is_packed_ahead_of_the_calls(forms_of):
    form = forms_of(Convolution(2, (8, 8), 64, 64, (3, 3), padding=1, groups=4, weight="constant").func())["merged"]
    assert (len(form.packings), len(form.preparations), form.product.diagonal) == (0, 1, 4)


def test_an_image_that_needs_more_dimensions_than_a_tensor_map_has_is_declined(forms_of):
    assert "too many dimensions" in forms_of(random_convolution(TOO_MANY_DIMENSIONS).func()).reason


def test_a_depthwise_convolution_is_declined(forms_of):
    assert "depthwise" in forms_of(Convolution(2, (8, 8), 32, 32, (3, 3), padding=1, groups=32).func()).reason


@pytest.mark.parametrize("channels", [1, 3])
def test_few_channels_share_their_lines_with_other_taps(forms_of, channels):
    stem = Convolution(2, (18, 20), channels, 16, (7, 7), stride=2, padding=3, channels_first=(True, False))
    assert_forms_compute(forms_of, stem.func(), stem.reference)
    assert forms_of(stem.func())["strips"].k_steps == channels
