"""How far a right kernel's result may be from the reference's."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tunespace.api import Numerics, ir
from tunespace.measure.inputs import Style, coarsest_spacing, longest_float_sum, spacing
from tunespace.workloads import Workload

_TF32_SPACING = 2.0**-10
_FP8_SUM_SPACING = 2.0**-11  # no matrix unit sums fp8 products with all of float32's bits
_TRUNCATION_PER_TERM = 2.0**-28
_LEAST_SPACING = {False: 2.0**-21, True: 2.0**-16}  # by fast math: what exp, erf and division may be off by


def tolerance(
    workload: Workload, numerics: Numerics, dtype: str, want: NDArray[Any], rounded: NDArray[Any], style: Style
) -> tuple[float, float]:
    """Relative and absolute. `rounded` is what the workload's own types give, summing in order."""
    finite = np.isfinite(want) & np.isfinite(rounded)
    want, rounded = want[finite], rounded[finite]
    typical = float(np.sqrt(np.mean(np.square(want)))) if want.size else 0.0
    if (given := workload.expected.tolerance) is not None:
        return given, given * typical
    noise = float(np.abs(want - rounded).max(initial=0))
    if not ir.is_float(dtype):  # a float that is rounded to an integer may fall on either side
        quantizes = style != "sparse" and longest_float_sum(workload) and ir.bytes_of(dtype) < 4
        return 0.0, max(noise, 1.0) if quantizes else noise
    if style == "sparse" and noise == 0 and is_exact(want) and not numerics.fast_math:
        return _LEAST_SPACING[False], _LEAST_SPACING[False]  # less than one, in any sum that stays exact
    step = max(
        spacing(dtype),
        coarsest_spacing(workload),
        _TF32_SPACING * numerics.tf32,
        _TF32_SPACING**2 * numerics.tf32x3,
    )
    if any(x.dtype.startswith("float8") and x.is_read for x in workload.parameters):
        step = max(step, _FP8_SUM_SPACING * (4 if numerics.fast_math else 1))
    step = max(step, _LEAST_SPACING[numerics.fast_math] * (2.0**-28 if dtype == "float64" else 1))
    if dtype != "float64":  # matrix units truncate as they add, so their error grows with the terms
        step = max(step, longest_float_sum(workload) * _TRUNCATION_PER_TERM)
    # The worst of a few results says little about the worst that another order of summing could give.
    margin = 4 if want.size >= 256 else 32
    return 4 * step, 4 * step * typical + margin * noise


def is_exact(values: NDArray[Any]) -> bool:
    """Whether they are whole numbers that no sum in float32 has had to round. All large floats are whole."""
    return bool(np.array_equal(values, np.rint(values)) and np.abs(values).max(initial=0) < 2**24)
