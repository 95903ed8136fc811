"""The descriptors through which TMA reads the operands and writes the output."""

from dataclasses import dataclass

from tunespace.kit import ir, place_values, size_of
from tunespace_hopper_wgmma.config import HopperConfig
from tunespace_hopper_wgmma.forms import Form, Matrix
from tunespace_hopper_wgmma.instruction import ROW_BYTES
from tunespace_hopper_wgmma.patches import leading_box
from tunespace_hopper_wgmma.shape import WARP_ROWS

_SWIZZLES = {32: 1, 64: 2, 128: 3}  # CUtensorMapSwizzle, by the bytes in a row of the box
_L2_PROMOTION_128B = 2
_AS_TF32 = 11  # CUtensorMapDataType: rounds to nearest on the way, where wgmma would truncate


@dataclass(frozen=True)
class Dimension:
    extent: int
    stride: int
    box: int
    coordinate: str
    """The C++ expression for where a copy starts along this dimension."""
    step: int = 1


@dataclass(frozen=True)
class TensorMap:
    matrix: Matrix
    dimensions: list[Dimension]
    """The dimensions, innermost first."""
    is_operand: bool

    @property
    def coordinates(self) -> str:
        return ", ".join(dimension.coordinate for dimension in self.dimensions)

    def encoding(self) -> tuple[str, list[int]]:
        """The type and the numbers that TVM's `cuTensorMapEncodeTiled` takes after the address."""
        size, dimensions = ir.bytes_of(self.matrix.dtype), self.dimensions
        numbers = [each.extent for each in dimensions] + [each.stride * size for each in dimensions[1:]]
        numbers += [each.box * each.step for each in dimensions] + [each.step for each in dimensions]
        numbers += [0, _SWIZZLES[dimensions[0].box * size], _L2_PROMOTION_128B, 0]  # no interleave; zero fill
        if self.is_operand and self.matrix.dtype == "float32":
            return "float32", [*numbers, _AS_TF32]
        return f"uint{8 * size}", numbers


def tensor_maps(config: HopperConfig) -> dict[str, TensorMap]:
    """The maps `a`, `b` and, if results are staged, `out`. The blocks that share an operand each load a part of it."""
    form = config.form
    _, m, n, k = form.extents
    window = form.window
    if window is None:
        a = _operand(form, form.a, m, k, config.tile_m, config.cluster_n)
        b = _operand(form, form.b, n, k, config.tile_n, config.cluster_m)
    else:
        a = _image(config)
        b = _operand(form, form.b, n, window.channels, config.tile_n, config.cluster_m, "channel(k)")
        b.append(Dimension(window.taps, window.channels * form.b.column_stride, 1, "tap(k)"))
    maps = {"a": TensorMap(form.a, a, is_operand=True), "b": TensorMap(form.b, b, is_operand=True)}
    if config.is_staged:
        maps["out"] = TensorMap(form.out, _output(config), is_operand=False)
    return maps


def _operand(
    form: Form, matrix: Matrix, rows: int, k: int, tile: int, sharers: int, along_k: str = "k"
) -> list[Dimension]:
    line = ROW_BYTES // form.wgmma.element_bytes
    if matrix.is_row_major:
        plane = [Dimension(k, 1, line, along_k), Dimension(rows, matrix.row_stride, tile // sharers, "row")]
    else:
        plane = [Dimension(rows, 1, line, "row"), Dimension(k, matrix.column_stride, line // sharers, along_k)]
    return plane + _batches(form, matrix)


def _batches(form: Form, matrix: Matrix) -> list[Dimension]:
    """The dimensions for the batch axes. An axis along which the matrix is broadcast gets none."""
    extents = [axis.extent for axis in form.batch_axes]
    parts = zip(extents, place_values(extents), matrix.outer_strides, strict=True)
    moving = [(extent, step, stride) for extent, step, stride in parts if stride]
    return [Dimension(extent, stride, 1, f"batch / {step} % {extent}") for extent, step, stride in reversed(moving)]


def _image(config: HopperConfig) -> list[Dimension]:
    window = config.form.window
    assert window is not None
    dimensions, stride = [Dimension(window.channels, 1, config.form.wgmma.k_tile, "channel(k)")], window.channels
    box = leading_box(config.patch, config.tile_m // config.cluster_n)
    taps = (f"tap(k) % {size_of(window.x.taps)}", f"tap(k) / {size_of(window.x.taps)}", "0")
    for slide, side, name, tap in zip(window.slides, box, ("x", "y", "image"), taps, strict=True):
        start = f"pixel(row).{name} * {slide.stride} + {tap} * {slide.dilation} - ({slide.padding})"
        dimensions.append(Dimension(slide.size, stride, side, start, slide.stride))
        stride *= slide.size
    return dimensions


def _output(config: HopperConfig) -> list[Dimension]:
    """The output's map. Each warp stores its own rows of a chunk."""
    form = config.form
    _, m, n, _ = form.extents
    dimensions, stride = [Dimension(n, 1, config.chunk, "column")], form.out.row_stride
    if form.window is None:
        return [*dimensions, Dimension(m, stride, WARP_ROWS, "row"), *_batches(form, form.out)]
    box = leading_box(config.patch, WARP_ROWS)
    for outputs, side, name in zip(form.window.outputs, box, ("x", "y", "image"), strict=True):
        dimensions.append(Dimension(outputs, stride, side, f"pixel(row).{name}"))
        stride *= outputs
    return dimensions
