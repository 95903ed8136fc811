"""NHWC convolution as an implicit GEMM. A tile's rows are a box of pixels, which TMA reads once for each tap."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from math import prod

from tunespace.kit import GemmProblem, Slide, size_of

_MAX_TMA_STRIDE = 8
_MAX_TMA_BOX = 256


@dataclass(frozen=True)
class ImageWindow:
    """The window of a convolution whose image TMA can read in place."""

    x: Slide
    y: Slide
    images: Slide
    channels: int

    @property
    def slides(self) -> tuple[Slide, Slide, Slide]:
        """Innermost first, as TMA counts dimensions."""
        return self.x, self.y, self.images

    @property
    def outputs(self) -> list[int]:
        """The output's extent along each slide."""
        return [size_of(slide.outputs) for slide in self.slides]

    @property
    def taps(self) -> int:
        return size_of(self.y.taps + self.x.taps)


def find_window(gemm: GemmProblem) -> ImageWindow | None:
    """The window, if the image is N x H x W x C, with M in that order and K as the taps and then the channels."""
    if gemm.window is None or len(gemm.window) != 4:
        return None
    images, y, x, channels = gemm.window
    in_order = images.outputs + y.outputs + x.outputs == gemm.m and y.taps + x.taps + channels.taps == gemm.k
    is_addressable = all(0 < slide.stride <= _MAX_TMA_STRIDE for slide in gemm.window)
    is_window = in_order and is_addressable and channels.is_covered_by(channels.taps)
    return ImageWindow(x, y, images, channels.size) if is_window else None


@lru_cache(maxsize=64)
def patch_for(window: ImageWindow, rows: int) -> tuple[int, ...]:
    """The box of `rows` pixels (x, y, images) that covers the output with least waste; `rows` is a power of two."""
    sides = [1 << i for i in range(rows.bit_length())]
    boxes = [
        box
        for box in product(sides, repeat=3)
        if prod(box) == rows and all(n * s.stride <= _MAX_TMA_BOX for n, s in zip(box, window.slides, strict=True))
    ]
    return min(boxes, key=lambda box: (prod(patch_counts(window, box)), -box[0], -box[1]))


def patch_counts(window: ImageWindow, box: tuple[int, ...]) -> list[int]:
    """How many boxes cover the output along each slide."""
    return [-(-outputs // side) for side, outputs in zip(box, window.outputs, strict=True)]


def leading_box(box: tuple[int, ...], rows: int) -> list[int]:
    """The box that the first `rows` pixels of a patch form."""
    sides = []
    for side in box:
        sides.append(min(side, rows))
        rows //= sides[-1]
    return sides
