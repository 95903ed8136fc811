"""Whether a result is the original's, as far as two correct programs can agree."""

from collections.abc import Iterable
from math import ceil

import numpy as np

from tunespace.api import Numerics
from tunespace.kit import ops

_TOLERANCES = {"float64": 1e-7, "float32": 1e-4, "float16": 5e-3, "bfloat16": 4e-2}
"""The error allowed for each type that a model computes in, as a share of the size of the results."""

_WORST_ELEMENT = 10  # how many times the tolerance a single element may be off by
_SHARE_NEAR_A_TIE = 1e-4  # of floats up to 255, a few times those that are within a last bit of a tie


def tolerance_for(dtypes: Iterable[str], numerics: Numerics) -> float:
    relaxed = _TOLERANCES["float16"] if numerics.tf32 or numerics.fast_math else 0
    return max(relaxed, 0, *(_TOLERANCES.get(dtype, 0) for dtype in dtypes))


def difference(got: ops.Array, want: ops.Array, tolerance: float, noise: float = 0) -> str | None:
    """How `got` differs from `want`, or None if it does not. `noise` is an absolute error that is allowed besides."""
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return f"it is {got.dtype}{list(got.shape)}, and should be {want.dtype}{list(want.shape)}"
    if got.dtype.kind in "biu":
        wrong = got != want
    else:
        wide = "float64" if got.dtype == "float64" or got.size < 1 << 20 else "float32"
        wrong = _wrong_floats(got.astype(wide), want.astype(wide), tolerance, noise)
    if not wrong.any():
        return None
    at = tuple(map(int, np.unravel_index(np.argmax(wrong), wrong.shape)))
    return f"{wrong.sum()} of {wrong.size} elements differ; at {list(at)} it is {got[at]}, and should be {want[at]}"


def is_rounded_alike(got: ops.Array, want: ops.Array) -> bool:
    """Whether two quantisations of a float tensor agree, if its last bits may differ between them.

    The few floats that lie next to a tie may then go to either side.
    """
    if (got.shape, got.dtype) != (want.shape, want.dtype) or got.dtype.kind not in "iu" or got.itemsize > 2:
        return False
    steps = np.abs(got.astype("int32") - want)
    return bool(steps.max(initial=0) <= 1 and steps.sum() <= ceil(_SHARE_NEAR_A_TIE * steps.size))


def _wrong_floats(got: ops.Array, want: ops.Array, tolerance: float, noise: float) -> ops.Array:
    finite = np.isfinite(got) & np.isfinite(want)
    wrong = ~finite & (got != want) & ~(np.isnan(got) & np.isnan(want))
    with np.errstate(all="ignore"):
        error, size = np.where(finite, np.abs(got - want), 0), np.where(finite, np.abs(want), 0)
        # Each error is measured against its own element and the typical one, so a few huge elements hide nothing.
        shares = np.where(error > noise, error / (size + typical_size(want)), 0)
    is_off_throughout = np.sqrt(np.mean(np.square(shares))) > tolerance if shares.size else False
    return wrong | (shares > tolerance * (1 if is_off_throughout else _WORST_ELEMENT))


def typical_size(array: ops.Array) -> float:
    """The size that three quarters of the finite elements that are not zero stay under."""
    sizes = np.abs(array.ravel()[:: array.size // 100_003 + 1].astype("float64"))
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    return float(np.quantile(sizes, 0.75, method="lower")) if sizes.size else 0.0
