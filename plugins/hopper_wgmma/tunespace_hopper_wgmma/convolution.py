"""NHWC convolution as an implicit GEMM. A tile's rows are a box of pixels, which TMA reads once for each tap."""

from dataclasses import dataclass
from functools import cache
from itertools import product
from math import prod

from tunespace.api import Axis, FusedContraction, Operand, ir

_MAX_TMA_STRIDE = 8
_MAX_TMA_BOX = 256


@dataclass(frozen=True)
class Slide:
    """One dimension of the image: `input = output * stride + tap * dilation - padding`."""

    inputs: int
    outputs: int
    taps: int
    stride: int
    dilation: int
    padding: int


@dataclass(frozen=True)
class Window:
    x: Slide
    y: Slide
    images: Slide
    channels: int

    @property
    def slides(self) -> tuple[Slide, Slide, Slide]:
        """Innermost first, as TMA counts."""
        return self.x, self.y, self.images

    @property
    def taps(self) -> int:
        return self.x.taps * self.y.taps


def find_window(fused: FusedContraction, image: Operand, m_axes: tuple[Axis, ...]) -> Window | None:
    """The window, if the image is N x H x W x C, with M in that order and K as taps and then channels."""
    if len(image.indices) != 4:
        return None
    k_axes, shape = fused.contraction.k, ir.shape_of(image.buffer)
    slides, outputs, taps = [], [], []
    for index, size in zip(image.indices, shape, strict=True):
        if (linear := fused.coefficients(index)) is None:
            return None
        factors, offset = linear
        along, tap = ([x for x in axes if factors[x]] for axes in (m_axes, k_axes))
        if len(along) > 1 or len(tap) > 1:
            return None
        (count, stride), (width, dilation) = ((x[0].extent, factors[x[0]]) if x else (1, 1) for x in (along, tap))
        slides.append(Slide(size, count, width, stride, dilation, -offset))
        outputs += along
        taps += tap
    images, y, x, channels = slides
    plain = channels == Slide(shape[3], 1, shape[3], 1, 1, 0) and images.taps == 1
    in_order = tuple(outputs) == m_axes and tuple(taps) == k_axes
    strided = all(0 < s.stride <= _MAX_TMA_STRIDE for s in slides)
    return Window(x, y, images, shape[3]) if plain and in_order and strided else None


@cache
def patch_for(window: Window, rows: int) -> tuple[int, ...]:
    """The box of `rows` pixels (x, y, images) that covers the output with least waste; `rows` is a power of two."""
    sides = [1 << i for i in range(rows.bit_length())]
    boxes = [
        box
        for box in product(sides, repeat=3)
        if prod(box) == rows and all(n * s.stride <= _MAX_TMA_BOX for n, s in zip(box, window.slides, strict=True))
    ]
    return min(boxes, key=lambda box: (prod(patch_counts(window, box)), -box[0], -box[1]))


def patch_counts(window: Window, box: tuple[int, ...]) -> list[int]:
    return [-(-s.outputs // n) for n, s in zip(box, window.slides, strict=True)]


def leading_box(box: tuple[int, ...], rows: int) -> list[int]:
    """The box that the first `rows` pixels of a patch form."""
    sides = []
    for side in box:
        sides.append(min(side, rows))
        rows //= sides[-1]
    return sides
