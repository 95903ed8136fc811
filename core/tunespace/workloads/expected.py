"""What a user may say about checking a workload: on which inputs, against what, and how closely."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import isfinite
from typing import TYPE_CHECKING, Any

import numpy as np

from tunespace.errors import TunespaceError, unknown

if TYPE_CHECKING:
    from tunespace.workloads.workload import Workload


@dataclass(frozen=True, eq=False)
class Expected:
    inputs: Mapping[str, Any] | None = None
    """Inputs by parameter name. Those that are left out are generated."""
    reference: Callable[..., Any] | None = None
    """A function from the parameters that the workload reads, as NumPy arrays, to those that it writes."""
    tolerance: float | None = None
    """The error that an element may have, as a share of its own size plus the typical size."""


def expecting(
    workload: "Workload", inputs: Mapping[str, Any] | Sequence[Any] | None, reference: Any, tolerance: float | None
) -> "Workload":
    if tolerance is not None and not (isinstance(tolerance, int | float) and isfinite(tolerance) and tolerance >= 0):
        raise TunespaceError(f"the tolerance must be a number from 0 up, not {tolerance!r}")
    if reference is not None and not callable(reference):
        raise TunespaceError(f"the reference must be a function, not a {type(reference).__name__}")
    read = {parameter.name: parameter for parameter in workload.parameters if parameter.is_read}
    if inputs is not None and not isinstance(inputs, Mapping):
        if len(inputs) != len(read):
            raise TunespaceError(f"{workload.name} reads {len(read)} parameters ({', '.join(read)}), not {len(inputs)}")
        inputs = dict(zip(read, inputs, strict=True))
    arrays = {name: np.asarray(value) for name, value in (inputs or {}).items()}
    for name, array in arrays.items():
        if name not in read:
            raise unknown(f"input of {workload.name}:", name, read)
        if array.shape != (read[name].shape or ()):
            raise TunespaceError(f"input {name} must have the shape {read[name].shape or ()}, not {array.shape}")
    return replace(workload, expected=Expected(arrays or None, reference, tolerance))
