from hypothesis import given
from hypothesis import strategies as st

from tunespace.kit import common_tile, fit_levels, tile_sizes

options = st.lists(st.integers(1, 16), min_size=1, max_size=4)


@given(st.integers(1, 5000), st.lists(options, min_size=1, max_size=3))
def test_every_fitted_tile_divides_a_lightly_padded_extent(extent, levels):
    fitted = fit_levels(extent, levels)
    padded = extent + -extent % common_tile(fitted)
    assert padded <= 1.15 * extent
    assert all(padded % size == 0 for size in tile_sizes(fitted))


def test_an_extent_that_fits_keeps_all_its_options():
    assert fit_levels(1024, [(1, 2, 4), (8, 16)]) == [(1, 2, 4), (8, 16)]
