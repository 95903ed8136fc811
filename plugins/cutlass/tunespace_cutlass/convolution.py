"""Recognise a two-dimensional convolution, its data gradient or its weight gradient, in any layout.

All three read an image at `a * i + b * j - padding`, where one of `i` and `j` is an axis of the result and the other
is summed over. Which of the two counts the filter's taps tells them apart.
"""

from dataclasses import dataclass
from math import prod

from tvm import tirx
from tvm.ir import Var

from tunespace.api import Axis, Contraction, Declined, FusedContraction, ir
from tunespace_cutlass.dilation import Dilated
from tunespace_cutlass.problem import Dimension, Problem, Tensor, Window

_ORDERS = ((0, 1, 2, 3), (0, 2, 3, 1))  # where N, H, W and C are in NHWC and in NCHW
_NO_WINDOW = "is neither a product of matrices nor a two-dimensional convolution in one group"


@dataclass(frozen=True)
class _Slide:
    """One dimension of the image."""

    extent: int
    kept: Dimension
    kept_step: int
    summed: Dimension
    summed_step: int
    offset: int


def find_convolution(fused: FusedContraction, dilated: Dilated | None) -> Problem | Declined:
    reason = Declined(_NO_WINDOW)
    for con in (fused.contraction, fused.contraction.swapped()):
        plain = con.b.buffer not in fused.padded and not con.batch and len(con.n) <= 1
        is_image = len(con.a.indices) == 4 and (dilated is None or con.a.buffer.same_as(dilated.spread))
        slides = _slides(fused, con) if plain and is_image else None
        for order in _ORDERS if slides else ():
            if isinstance(found := _problem(fused, con, [slides[i] for i in order], order, dilated), Problem):  # type: ignore[index]
                return found
            reason = reason if found is None else found
    return reason


def _slides(fused: FusedContraction, con: Contraction) -> list[_Slide] | None:
    slides = []
    for index, extent in zip(con.a.indices, ir.shape_of(con.a.buffer), strict=True):
        if (linear := fused.coefficients(index)) is None:
            return None
        factors, offset = linear
        kept, summed = (tuple(x for x in axes if factors[x]) for axes in (con.m, con.k))
        if len(kept) > 1 or len(summed) > 1:
            return None
        kept_step, summed_step = (factors[x[0]] if x else 1 for x in (kept, summed))
        slides.append(_Slide(extent, kept, kept_step, summed, summed_step, offset))
    return slides if sum(len(x.kept + x.summed) for x in slides) == len(con.m + con.k) else None


def _problem(
    fused: FusedContraction, con: Contraction, slides: list[_Slide], order: tuple[int, ...], dilated: Dilated | None
) -> Problem | Declined | None:
    images, y, x, channels = slides

    def whole(slide: _Slide, axes: Dimension) -> bool:
        steps = slide.kept_step, slide.summed_step, slide.offset
        return steps == (1, 1, 0) and slide.kept + slide.summed == axes and _extent(axes) == slide.extent

    def operand(dimensions: tuple[Dimension, ...], flipped: Dimension = ()) -> Tensor:
        backwards = {a.var: a.extent - 1 - a.var for a in flipped}
        return Tensor(con.b.buffer, ir.substitute(list(con.b.indices), backwards), dimensions)

    def result(*dimensions: Dimension) -> Tensor:
        return Tensor(con.c.buffer, con.c.indices, dimensions)

    image, plane = _image(con.a.buffer if dilated is None else dilated.source, order), (y, x)
    n, h, w, c = image.shape
    if min(s.kept_step for s in plane) < 1:
        return None
    if whole(images, images.kept) and whole(channels, channels.summed):
        rows, columns, r, s, k = (_extent(a) for a in (y.kept, x.kept, y.summed, x.summed, con.n))
        out = result(images.kept, y.kept, x.kept, con.n)
        # A tap that runs backwards is one that runs forwards from the other end, in a flipped filter.
        starts = [z.offset + min(0, z.summed_step) * (_extent(z.summed) - 1) for z in plane]
        if dilated is None:
            if max(starts) > 0:
                return Declined("its window starts inside the image; CUTLASS pads, and does not crop")
            weight = operand((con.n, y.summed, x.summed, channels.summed), _taps(plane, backwards=True))
            strides, dilations = (y.kept_step, x.kept_step), (abs(y.summed_step), abs(x.summed_step))
            window = Window((n, h, w, c, k, r, s, rows, columns), (-starts[0], -starts[1]), strides, dilations)
            return Problem("fprop", fused, image, weight, out, window)
        steps = [dilated.steps[i] for i in order]
        padding = starts[0] + r - 1, starts[1] + s - 1
        if {steps[0], steps[3], *(z.kept_step for z in plane), *(abs(z.summed_step) for z in plane)} != {1} or min(
            padding
        ) < 0:
            return Declined("CUTLASS has no transposed convolution with both strides and a dilated filter")
        weight = operand((channels.summed, y.summed, x.summed, con.n), _taps(plane, backwards=False))
        window = Window((n, rows, columns, k, c, r, s, h, w), padding, (steps[1], steps[2]), (1, 1))
        return Problem("dgrad", fused, image, weight, out, window)
    if dilated is None and whole(images, images.summed) and whole(channels, channels.kept):
        if max(y.offset, x.offset) > 0 or min(z.summed_step for z in plane) < 1:
            return None
        r, s, p, q, k = (_extent(a) for a in (y.kept, x.kept, y.summed, x.summed, con.n))
        strides, dilations = (y.summed_step, x.summed_step), (y.kept_step, x.kept_step)
        window = Window((n, h, w, c, k, r, s, p, q), (-y.offset, -x.offset), strides, dilations)
        gradient = operand((images.summed, y.summed, x.summed, con.n))
        return Problem("wgrad", fused, gradient, image, result(con.n, y.kept, x.kept, channels.kept), window)
    return None


def _image(buffer: Var, order: tuple[int, ...]) -> Tensor:
    axes = [(Axis(Var(f"i{i}", "int32"), n),) if n > 1 else () for i, n in enumerate(ir.shape_of(buffer))]
    return Tensor(buffer, [x[0].var if x else tirx.const(0, "int32") for x in axes], [axes[i] for i in order])


def _taps(plane: tuple[_Slide, ...], *, backwards: bool) -> Dimension:
    return tuple(axis for slide in plane if (slide.summed_step < 0) == backwards for axis in slide.summed)


def _extent(dimension: Dimension) -> int:
    return prod(x.extent for x in dimension)
