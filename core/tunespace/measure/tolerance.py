"""How far a right kernel's result may be from the reference's.

An element passes if `abs(got - want) <= absolute + relative * abs(want)`. The relative part is a few steps of the
coarsest arithmetic that the kernel may use. The absolute part covers results that cancel to near zero: it is the same
share of a typical result, plus a multiple of the rounding noise that the workload shows when it sums in order.
Where `is_judged_by_rows`, the absolute part is also at least that share of a typical result of the element's own row.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tunespace.api import Numerics
from tunespace.kit import ir
from tunespace.measure.inputs import Style, coarsest_spacing, longest_float_sum, spacing
from tunespace.workloads.workload import Workload

_STEPS = 4  # of rounding that a result may be off by: one each for an operand, a product, the sum and the store

# The size of one step, relative to the value, in arithmetic that is coarser than the types in the function suggest.
_TF32_STEP = 2.0**-10  # tf32 keeps 10 bits of mantissa, and three such products keep twice as many
_FP8_SUM_STEP = 2.0**-11  # no matrix unit sums fp8 products with all of float32's bits
_UNPROMOTED_FP8_STEP = 2.0**-9  # with fast math, the unit's sums are never added to true float32 ones
_FUNCTION_STEP = 2.0**-21  # float32's exp, erf and division are within a few units in the last place
_FAST_FUNCTION_STEP = 2.0**-16  # their approximations under fast math are not
_FLOAT64_SCALE = 2.0**-28  # float64 has 29 more bits of mantissa than float32, so its functions are that much closer
_TRUNCATION_PER_TERM = 2.0**-28  # matrix units truncate as they add, so their error grows with the number of terms

# The noise is the worst error among the results. With few results, another order of summing can do much worse.
_NOISE_MARGIN, _NOISE_MARGIN_OF_FEW = 4, 32
_FEW_RESULTS = 256

_LARGEST_EXACT = 2**24  # float32 holds every whole number up to here


def tolerance(
    workload: Workload, numerics: Numerics, dtype: str, want: NDArray[Any], rounded: NDArray[Any], style: Style
) -> tuple[float, float]:
    """The relative and the absolute tolerance. `rounded` is what the workload's own types give, summing in order."""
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
        return _FUNCTION_STEP, _FUNCTION_STEP  # too little to hide a missing term of a sum that stays exact
    relative = _STEPS * _coarsest_step(workload, numerics, dtype)
    return relative, relative * typical + noise * (_NOISE_MARGIN_OF_FEW if want.size < _FEW_RESULTS else _NOISE_MARGIN)


def is_judged_by_rows(workload: Workload) -> bool:
    """Whether the function sums products of what it has computed from other sums, as attention does.

    Its rows may then differ in size by orders of magnitude, and each has the rounding errors of its own size.
    """
    sums = [block for block in ir.blocks_of(workload.func) if block.init is not None]
    products = [block for block in sums if len({load.source for load in ir.loads(block.body)}) > 2]
    return workload.expected.tolerance is None and len(sums) > 2 and len(products) > 1


def _coarsest_step(workload: Workload, numerics: Numerics, dtype: str) -> float:
    steps = [spacing(dtype), coarsest_spacing(workload), _TF32_STEP * numerics.tf32, _TF32_STEP**2 * numerics.tf32x3]
    if any(parameter.dtype.startswith("float8") and parameter.is_read for parameter in workload.parameters):
        steps.append(_UNPROMOTED_FP8_STEP if numerics.fast_math else _FP8_SUM_STEP)
    function_step = _FAST_FUNCTION_STEP if numerics.fast_math else _FUNCTION_STEP
    if dtype == "float64":
        return max(*steps, function_step * _FLOAT64_SCALE)
    return max(*steps, function_step, longest_float_sum(workload) * _TRUNCATION_PER_TERM)


def is_exact(values: NDArray[Any]) -> bool:
    """Whether the values are whole numbers that no sum in float32 has had to round. Every large float is whole."""
    return bool(np.array_equal(values, np.rint(values)) and np.abs(values).max(initial=0) < _LARGEST_EXACT)
