"""A GEMM problem as an image, a weight and an epilogue, over axes of 32 bits."""

from dataclasses import dataclass
from functools import cached_property

from tvm import tirx
from tvm.ir import Expr, TensorLoad, Var
from tvm_ffi import structural_equal, structural_map

from tunespace import kit
from tunespace.api import Declined
from tunespace.kit import Axes, Axis, GemmProblem, Linear, RunTimeSize, analyzer_over, ir
from tunespace_cpu_tiling.building import overhangs_of
from tunespace_cpu_tiling.nests.flattening import FlatBuffers, check_buffers, flattened, narrowed
from tunespace_cpu_tiling.nests.nest import Nest, new_axis

_MOST_PHASES = 16  # each is a kernel of its own to compile
_LEAST_INNER_CHANNELS = 8


@dataclass(frozen=True, eq=False)
class Convolution:
    """An ordinary convolution, or one phase of a transposed one. A dense layer is one without taps."""

    stack: Axes
    """The axes along which the weight changes besides `outputs`, such as the groups."""
    pixels: Axes
    """In the output's order. The last is a line of the image."""
    outputs: Axis
    steps: Axes
    """The axes that are summed over."""
    image: Var
    places: tuple[Linear, ...]
    """Where the image is read in each of its dimensions. Beyond its bounds it counts as zero."""
    element: Var
    pixel: Expr
    """What is multiplied, in terms of `element`, which stands for the image's own value."""
    weight: Expr
    total: Var
    finish: Nest
    """Stores the results, in terms of `total`."""
    dtype: str
    """The type that the kernel multiplies and sums in."""

    def is_alone(self, axis: Axis) -> bool:
        """Whether no other axis of the pixels or the steps moves along the same dimension of the image."""
        others = [other for other in self.pixels + self.steps if other is not axis]
        return not any(place[axis] and place[other] for place in self.places for other in others)

    @cached_property
    def channels(self) -> Axis | None:
        alone = [axis for axis in self.steps if self.is_alone(axis) and min(place[axis] for place in self.places) >= 0]
        return max(alone, key=lambda axis: axis.extent, default=None)

    @property
    def has_inner_channels(self) -> bool:
        """Whether the channels are the innermost loop, and the innermost dimension of the image's copy."""
        return self.channels is not None and self.channels.extent >= _LEAST_INNER_CHANNELS

    @cached_property
    def loops(self) -> Axes:
        """`steps` in the order in which the kernel goes through them.

        Without inner channels, the innermost goes down the window. Along a line, neighbouring pixels would share
        their loads, and LLVM would run out of registers in keeping those.
        """
        channels, taps = tuple(filter(None, [self.channels])), tuple(x for x in self.steps if x is not self.channels)
        return taps + channels if self.has_inner_channels else channels + taps[::-1]

    @cached_property
    def layout(self) -> Linear:
        """The offset of a pixel in the image itself."""
        dimensions = list(zip(self.places, kit.place_values(ir.shape_of(self.image)), strict=True))
        axes = self.stack + self.pixels + self.steps
        factors = {axis: sum(place[axis] * step for place, step in dimensions) for axis in axes}
        return Linear(factors, sum(place.offset * step for place, step in dimensions))

    @cached_property
    def is_plain(self) -> bool:
        """Whether the image can be multiplied where it lies."""
        return self.pixel.same_as(self.element) and not any(
            map(any, overhangs_of(self.places, ir.shape_of(self.image)))
        )


@dataclass(frozen=True, eq=False)
class Phases:
    """A whole function."""

    phases: tuple[Convolution, ...]
    parameters: tuple[Var, ...]
    flat: FlatBuffers
    constant: Var | None
    """The weight's parameter, if the kernel may take it prepared."""


def find_phases(func: tirx.PrimFunc) -> Phases | Declined:
    if isinstance(gemm := kit.find_gemm(func, padding=True, prologues=True, dilation=True), Declined):
        return gemm
    if isinstance(refusal := check_buffers(filter(ir.is_buffer, gemm.parameters)), Declined):
        return refusal
    if not ir.is_float(gemm.sum_type):
        return Declined(f"sums in {gemm.sum_type}; needs floats")
    gemm = max((gemm, gemm.swapped()), key=lambda way: (_slides(way), kit.can_prepare(func, way, way.b)))
    is_constant = kit.can_prepare(func, gemm, gemm.b)
    if not _slides(gemm) and not is_constant:
        return Declined("has neither a sliding window nor a constant weight")
    if not gemm.k or not gemm.n or gemm.b.is_padded or gemm.b.dilation:
        return Declined("has no sum, a single output channel or a padded weight")
    if isinstance(parts := kit.split_phases(gemm), Declined):
        return parts
    if len(parts) > _MOST_PHASES:
        return Declined(f"is a transposed convolution with more than {_MOST_PHASES} phases")
    flat, phases = FlatBuffers(), []
    for part in parts:
        if isinstance(phase := _convolution_of(part, flat), Declined):
            return phase
        phases.append(phase)
    if len({phase.channels and phase.channels.extent for phase in phases}) > 1:
        return Declined("its phases differ in their channels")
    return Phases(tuple(phases), gemm.parameters, flat, gemm.b.buffer if is_constant else None)


def _slides(gemm: GemmProblem) -> bool:
    """Whether operand A is read through a window."""
    mixes = (any(index[m] and index[k] for m in gemm.m for k in gemm.k) for index in gemm.a.linear_indices)
    return gemm.a.is_padded or gemm.a.dilation is not None or any(mixes)


def _convolution_of(gemm: GemmProblem, flat: FlatBuffers) -> Convolution | Declined:
    own = {axis: new_axis(axis.extent) for axis in gemm.axes}
    axes, values = tuple(own.values()), {old.var: new.var for old, new in own.items()}
    dtype, analyzer = "float64" if gemm.sum_type == "float64" else "float32", analyzer_over(axes)
    forms = [Linear.of(narrowed(index, analyzer), axes) for index in ir.substitute_cast(list(gemm.a.indices), values)]
    places = tuple(form for form in forms if form is not None)
    if len(places) < len(forms) or any(sum(bool(place[axis]) for place in places) > 1 for axis in axes):
        return Declined("its image is not indexed linearly, or is read along a diagonal")
    element = Var("element", gemm.a.dtype)
    as_element = (TensorLoad, lambda load: element if structural_equal(load, gemm.a.element) else load)
    factors = [structural_map([gemm.a.value], as_element)[0], gemm.b.value]
    pixel, weight = (factor.astype(gemm.sum_type).astype(dtype) for factor in ir.substitute_cast(factors, values))
    target, value = (flattened(x, axes, flat) for x in ir.substitute_cast([gemm.c.element, gemm.epilogue], values))
    stack, pixels, (outputs,), steps = (
        tuple(own[axis] for axis in some) for some in (gemm.batch + gemm.n[:-1], gemm.m, gemm.n[-1:], gemm.k)
    )
    pixels, steps = pixels or (new_axis(1),), steps or (new_axis(1),)
    finish = Nest((*stack, *pixels, outputs), target.source, target.indices[0], value)
    found = Convolution(
        stack, pixels, outputs, steps, gemm.a.buffer, places, element, pixel, weight, gemm.total, finish, dtype
    )
    if isinstance(kit.size_of((*stack, outputs, *steps)), RunTimeSize):
        return Declined("the size of its weight varies")
    if any(place[axis] < 0 for place in places for axis in pixels):
        return Declined("its image is read backwards")
    named = (axis for axis in pixels + steps if axis.var in ir.variables([pixel]))
    if not all(found.is_alone(axis) and max(place[axis] for place in places) > 0 for axis in named):
        return Declined("what it computes on its image depends on the window's position")
    return found
