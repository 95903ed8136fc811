"""Decides whether a kernel computes what its workload says. It lives in the runner process."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm
from numpy.typing import NDArray

from tunespace.api import Context, ir
from tunespace.measure.inputs import Style, coarsest_spacing, longest_float_sum, make_inputs, spacing
from tunespace.measure.reference import NO_MISMATCH, scanners
from tunespace.workloads import Workload

Arguments = list[Any]
"""Device tensors, and numbers for scalar parameters."""

_SAMPLE = 1 << 18
_TF32_SPACING = 2.0**-10
_FP8_SUM_SPACING = 2.0**-11  # no matrix unit sums fp8 products with all of float32's bits
_TRUNCATION_PER_TERM = 2.0**-28
_LEAST_SPACING = {False: 2.0**-21, True: 2.0**-16}  # by fast math: what exp, erf and division may be off by


@dataclass(frozen=True)
class _Expectation:
    index: int
    want: tvm.runtime.Tensor
    relative: float
    absolute: float


@dataclass(frozen=True)
class _Case:
    style: Style
    start: Arguments
    expectations: list[_Expectation]


class Checker:
    """Runs the reference once; then each kernel on the same inputs, which stay on the device."""

    def __init__(
        self, workload: Workload, reference: tvm.runtime.Module, device: tvm.runtime.Device, context: Context
    ) -> None:
        self._workload, self._device, self._context = workload, device, context
        self._module = reference
        case, finite = self._case("normal")
        self._cases = [case]
        if finite < 1:  # perhaps a logarithm or a root: NaN would equal NaN, and prove nothing
            self._cases.append(self._case("positive")[0])
        # A tolerance that covers a long sum's rounding also hides a dropped term. Small integers do not round.
        if longest_float_sum(workload):
            self._cases.append(self._case("sparse")[0])
        self._work = self.fresh_arguments()

    def fresh_arguments(self) -> Arguments:
        """A new set of buffers that hold ordinary inputs."""
        return _copies(self._cases[0].start)

    def first_error(self, kernel: Callable[..., object]) -> str | None:
        """What `kernel` gets wrong, or None if it is right."""
        for case in self._cases:
            arguments = [
                start.copyto(work) if isinstance(start, tvm.runtime.Tensor) else start
                for start, work in zip(case.start, self._work, strict=True)
            ]
            kernel(*arguments)
            self._device.sync()
            for expected in case.expectations:
                if (error := self._compare(arguments[expected.index], expected)) is not None:
                    return error + (" on small integer inputs" if case.style == "sparse" else "")
        return None

    def _case(self, style: Style) -> tuple[_Case, float]:
        """Also says what share of the reference's results is finite."""
        start = [
            tvm.runtime.tensor(x, self._device) if isinstance(x, np.ndarray) else x
            for x in make_inputs(self._workload, style)
        ]
        wide = plain = self._run("wide", start)
        single_sum = sum(x.init is not None for x in ir.blocks_of(self._workload.func)) == 1
        if longest_float_sum(self._workload) and not (style == "sparse" and single_sum and self._is_exact(wide)):
            plain = self._run("plain", start)
        expectations, finite = [], 1.0
        for index, parameter in enumerate(self._workload.parameters):
            if parameter.is_written:
                want = _sample(wide[index])
                rounded = want if plain is wide else _sample(plain[index])
                finite = min(finite, float(np.isfinite(want).mean()))
                tolerance = self._tolerance(parameter.dtype, want, rounded, style)
                expectations.append(_Expectation(index, wide[index], *tolerance))
        return _Case(style, start, expectations), finite

    def _is_exact(self, results: Arguments) -> bool:
        outputs = [_sample(x) for x, p in zip(results, self._workload.parameters, strict=True) if p.is_written]
        return all(np.array_equal(x, np.rint(x)) for x in outputs)

    def _run(self, name: str, start: Arguments) -> Arguments:
        written = [x.is_written for x in self._workload.parameters]
        arguments = [x.copyto(self._device) if changes else x for x, changes in zip(start, written, strict=True)]
        self._module[name](*arguments)
        self._device.sync()
        return arguments

    def _tolerance(self, dtype: str, want: NDArray[Any], rounded: NDArray[Any], style: Style) -> tuple[float, float]:
        """Relative and absolute. `rounded` is what the workload's own types give, summing in order."""
        finite = np.isfinite(want) & np.isfinite(rounded)
        want, rounded = want[finite], rounded[finite]
        noise = float(np.abs(want - rounded).max(initial=0))
        if not ir.is_float(dtype):  # a float that is rounded to an integer may fall on either side
            quantizes = style != "sparse" and longest_float_sum(self._workload) and ir.bytes_of(dtype) < 4
            return 0.0, max(noise, 1.0) if quantizes else noise
        numerics = self._context.numerics
        if style == "sparse" and noise == 0 and np.array_equal(want, np.rint(want)) and not numerics.fast_math:
            return _LEAST_SPACING[False], _LEAST_SPACING[False]  # less than one, in any sum that stays exact
        step = max(
            spacing(dtype),
            coarsest_spacing(self._workload),
            _TF32_SPACING * numerics.tf32,
            _TF32_SPACING**2 * numerics.tf32x3,
        )
        if any(x.dtype.startswith("float8") and x.is_read for x in self._workload.parameters):
            step = max(step, _FP8_SUM_SPACING * (4 if numerics.fast_math else 1))
        step = max(step, _LEAST_SPACING[numerics.fast_math] * (2.0**-28 if dtype == "float64" else 1))
        if dtype != "float64":  # matrix units truncate as they add, so their error grows with the terms
            step = max(step, longest_float_sum(self._workload) * _TRUNCATION_PER_TERM)
        typical = float(np.sqrt(np.mean(np.square(want)))) if want.size else 0.0
        # The worst of a few results says little about the worst that another order of summing could give.
        margin = 4 if want.size >= 256 else 32
        return 4 * step, 4 * step * typical + margin * noise

    def _compare(self, got: tvm.runtime.Tensor, expected: _Expectation) -> str | None:
        parameter = self._workload.parameters[expected.index]
        got, want = (x._create_view((parameter.elements,)) for x in (got, expected.want))
        firsts = tvm.runtime.empty((scanners(parameter, self._context.target),), "int32", self._device)
        self._module[f"mismatch_{expected.index}"](got, want, expected.relative, expected.absolute, firsts)
        if (first := int(firsts.numpy().min())) == NO_MISMATCH:
            return None
        at = ", ".join(map(str, np.unravel_index(first, parameter.shape or ())))
        return f"{parameter.name}[{at}] is {got.numpy()[first]}, and should be {want.numpy()[first]}"


def _copies(arguments: Arguments) -> Arguments:
    return [x.copyto(x.device) if isinstance(x, tvm.runtime.Tensor) else x for x in arguments]


def _sample(tensor: tvm.runtime.Tensor) -> NDArray[np.float64]:
    flat = tensor.numpy().reshape(-1)
    return flat[:: (flat.size // _SAMPLE) | 1].astype(np.float64)
