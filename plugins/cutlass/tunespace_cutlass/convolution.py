"""A GEMM problem's window as one of CUTLASS's two-dimensional convolutions.

The forward convolution sums over the image's channels and keeps its images apart, and the gradient of the weight
does the opposite. The gradient of the image is a forward convolution over an image with zeros between its pixels.
"""

from collections.abc import Sequence
from dataclasses import replace

from tvm import tirx
from tvm.ir import Var

from tunespace.api import Declined
from tunespace.kit import Axis, GemmProblem, Slide, View, ir, size_of
from tunespace_cutlass.problem import Conv2d, Operation, Tensor

_LAYOUTS = ((0, 1, 2, 3), (0, 2, 3, 1))  # where N, H, W and C are, in an NHWC image and in an NCHW image
_NO_CONVOLUTION = Declined("is neither a product of matrices nor a two-dimensional convolution in one group")


def as_convolution(problem: GemmProblem) -> Operation | Declined:
    """Try either operand as the image, in either layout. The most telling refusal is kept."""
    refusal = _NO_CONVOLUTION
    for gemm in (problem, problem.swapped()):
        window = gemm.window or ()
        if len(window) != 4 or gemm.batch or len(gemm.n) > 1 or gemm.b.is_padded or gemm.b.dilation:
            continue
        for layout in _LAYOUTS:
            found = _operation(gemm, _image(gemm.a, layout), *(window[dimension] for dimension in layout))
            if isinstance(found, Operation):
                return found
            refusal = refusal if found is _NO_CONVOLUTION else found
    return refusal


def _operation(
    gemm: GemmProblem, image: Tensor, images: Slide, y: Slide, x: Slide, channels: Slide
) -> Operation | Declined:
    if min(y.stride, x.stride) < 1:
        return _NO_CONVOLUTION
    if images.is_covered_by(images.outputs) and channels.is_covered_by(channels.taps):
        convolution = _image_gradient if gemm.a.dilation else _forward
        return convolution(gemm, image, Tensor(gemm.c, (images.outputs, y.outputs, x.outputs, gemm.n)), y, x, channels)
    if not images.is_covered_by(images.taps) or not channels.is_covered_by(channels.outputs):
        return _NO_CONVOLUTION
    if gemm.a.dilation or min(y.padding, x.padding) < 0 or min(y.dilation, x.dilation) < 1:
        return _NO_CONVOLUTION
    # The gradient of the weight keeps the filter's taps and sums over pixels, so a slide's two halves change places.
    gradient = Tensor(gemm.b, (images.taps, y.taps, x.taps, gemm.n))
    out = Tensor(gemm.c, (gemm.n, y.outputs, x.outputs, channels.outputs))
    (n, h, w, c), (k, r, s, _), (_, p, q, _) = image.shape, out.shape, gradient.shape
    conv = Conv2d(n, h, w, c, k, r, s, p, q, (y.padding, x.padding), (y.dilation, x.dilation), (y.stride, x.stride))
    return Operation("wgrad", gemm, gradient, image, out, conv)


def _forward(
    gemm: GemmProblem, image: Tensor, out: Tensor, y: Slide, x: Slide, channels: Slide
) -> Operation | Declined:
    padding = _padding(y), _padding(x)
    if min(padding) < 0:
        return Declined("its window starts inside the image; CUTLASS pads, and does not crop")
    backwards = [slide for slide in (y, x) if slide.dilation < 0]
    weight = Tensor(_flipped(gemm.b, backwards), (gemm.n, y.taps, x.taps, channels.taps))
    (n, h, w, c), (k, r, s, _), (_, p, q, _) = image.shape, weight.shape, out.shape
    conv = Conv2d(n, h, w, c, k, r, s, p, q, padding, (y.stride, x.stride), (abs(y.dilation), abs(x.dilation)))
    return Operation("fprop", gemm, image, weight, out, conv)


def _image_gradient(
    gemm: GemmProblem, gradient: Tensor, out: Tensor, y: Slide, x: Slide, channels: Slide
) -> Operation | Declined:
    """The transposed convolution's input is the forward one's result, and its filter is the forward one's, flipped."""
    forwards = [slide for slide in (y, x) if slide.dilation >= 0]
    weight = Tensor(_flipped(gemm.b, forwards), (channels.taps, y.taps, x.taps, gemm.n))
    (n, h, w, c), (k, r, s, _), (_, p, q, _) = out.shape, weight.shape, gradient.shape
    padding = r - 1 - _padding(y), s - 1 - _padding(x)
    if {y.stride, x.stride, abs(y.dilation), abs(x.dilation)} != {1} or min(padding) < 0:
        return Declined("CUTLASS has no transposed convolution with both strides and a dilated filter")
    conv = Conv2d(n, h, w, c, k, r, s, p, q, padding, (y.spacing, x.spacing), (1, 1))
    return Operation("dgrad", gemm, gradient, weight, out, conv)


def _padding(slide: Slide) -> int:
    """The padding once a filter that is read backwards has been flipped, so that its last tap comes first."""
    return slide.padding - min(0, slide.dilation) * (size_of(slide.taps) - 1)


def _flipped(weight: View, slides: Sequence[Slide]) -> View:
    reversed_taps = {tap.var: tap.extent - 1 - tap.var for slide in slides for tap in slide.taps}
    return replace(weight, indices=tuple(ir.substitute(list(weight.indices), reversed_taps)))


def _image(operand: View, layout: tuple[int, ...]) -> Tensor:
    """The whole tensor behind an operand, with its dimensions in the order N, H, W, C."""
    buffer = operand.dilation.source if operand.dilation else operand.buffer
    dimensions = [
        (Axis(Var(f"i{i}", "int32"), size),) if size > 1 else () for i, size in enumerate(ir.shape_of(buffer))
    ]
    indices = tuple(axes[0].var if axes else tirx.const(0, "int32") for axes in dimensions)
    return Tensor(View(buffer, indices, sum(dimensions, ())), [dimensions[position] for position in layout])
