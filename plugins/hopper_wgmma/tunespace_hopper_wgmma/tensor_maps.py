"""The descriptors through which TMA reads the operands and writes the output."""

from dataclasses import dataclass

from tunespace.api import ir
from tunespace_hopper_wgmma.convolution import leading_box
from tunespace_hopper_wgmma.instruction import ROW_BYTES
from tunespace_hopper_wgmma.problem import Matrix, Problem
from tunespace_hopper_wgmma.tiling import WARP_ROWS, Tiling

_SWIZZLES = {32: 1, 64: 2, 128: 3}  # CUtensorMapSwizzle, by the bytes in a row of the box
_L2_PROMOTION_128B = 2
_AS_TF32 = 11  # CUtensorMapDataType: rounds to nearest on the way, where wgmma would truncate


@dataclass(frozen=True)
class Dimension:
    extent: int
    stride: int
    box: int
    coordinate: str
    """The C++ for where a copy starts along it."""
    step: int = 1


@dataclass(frozen=True)
class TensorMap:
    matrix: Matrix
    dimensions: list[Dimension]
    """Innermost first."""
    is_operand: bool

    @property
    def coordinates(self) -> str:
        return ", ".join(x.coordinate for x in self.dimensions)

    def encoding(self) -> tuple[str, list[int]]:
        """The type and the numbers that TVM's `cuTensorMapEncodeTiled` takes after the address."""
        size, dimensions = ir.bytes_of(self.matrix.dtype), self.dimensions
        numbers = [x.extent for x in dimensions] + [x.stride * size for x in dimensions[1:]]
        numbers += [x.box * x.step for x in dimensions] + [x.step for x in dimensions]
        numbers += [0, _SWIZZLES[dimensions[0].box * size], _L2_PROMOTION_128B, 0]  # no interleave; zero fill
        if self.is_operand and self.matrix.dtype == "float32":
            return "float32", [*numbers, _AS_TF32]
        return f"uint{8 * size}", numbers


def tensor_maps(tiling: Tiling) -> dict[str, TensorMap]:
    """`a`, `b` and, if results are staged, `out`. The blocks that share an operand each load a part of it."""
    problem = tiling.problem
    _, m, n, k = problem.extents
    window = problem.window
    if window is None:
        a = _operand(problem, problem.a, m, k, tiling.tile_m, tiling.cluster_n)
        b = _operand(problem, problem.b, n, k, tiling.tile_n, tiling.cluster_m)
    else:
        a = _image(tiling)
        b = _operand(problem, problem.b, n, window.channels, tiling.tile_n, tiling.cluster_m, "channel(k)")
        b.append(Dimension(window.taps, window.channels * problem.b.column_stride, 1, "tap(k)"))
    maps = {
        "a": TensorMap(problem.a, a, is_operand=True),
        "b": TensorMap(problem.b, b, is_operand=True),
    }
    if tiling.is_staged:
        maps["out"] = TensorMap(problem.out, _output(tiling), is_operand=False)
    return maps


def _operand(
    problem: Problem, matrix: Matrix, rows: int, k: int, tile: int, sharers: int, along_k: str = "k"
) -> list[Dimension]:
    line = ROW_BYTES // problem.wgmma.element_bytes
    if matrix.is_row_major:
        plane = [Dimension(k, 1, line, along_k), Dimension(rows, matrix.row_stride, tile // sharers, "row")]
    else:
        plane = [Dimension(rows, 1, line, "row"), Dimension(k, matrix.column_stride, line // sharers, along_k)]
    return plane + _batches(problem, matrix)


def _batches(problem: Problem, matrix: Matrix) -> list[Dimension]:
    """An axis along which the matrix is broadcast gets no dimension."""
    dimensions, inside = [], 1
    for axis, stride in zip(reversed(problem.batch_axes), reversed(matrix.outer_strides), strict=True):
        if stride:
            dimensions.append(Dimension(axis.extent, stride, 1, f"batch / {inside} % {axis.extent}"))
        inside *= axis.extent
    return dimensions


def _image(tiling: Tiling) -> list[Dimension]:
    window = tiling.problem.window
    assert window is not None
    dimensions, stride = [Dimension(window.channels, 1, tiling.problem.wgmma.k_tile, "channel(k)")], window.channels
    box = leading_box(tiling.patch, tiling.tile_m // tiling.cluster_n)
    taps = (f"tap(k) % {window.x.taps}", f"tap(k) / {window.x.taps}", "0")
    for slide, side, name, tap in zip(window.slides, box, ("x", "y", "image"), taps, strict=True):
        start = f"pixel(row).{name} * {slide.stride} + {tap} * {slide.dilation} - ({slide.padding})"
        dimensions.append(Dimension(slide.inputs, stride, side, start, slide.stride))
        stride *= slide.inputs
    return dimensions


def _output(tiling: Tiling) -> list[Dimension]:
    """Each warp stores its own rows of a chunk."""
    problem = tiling.problem
    _, m, n, _ = problem.extents
    dimensions, stride = [Dimension(n, 1, tiling.chunk, "column")], problem.out.row_stride
    if problem.window is None:
        return [*dimensions, Dimension(m, stride, WARP_ROWS, "row"), *_batches(problem, problem.out)]
    box = leading_box(tiling.patch, WARP_ROWS)
    for slide, side, name in zip(problem.window.slides, box, ("x", "y", "image"), strict=True):
        dimensions.append(Dimension(slide.outputs, stride, side, f"pixel(row).{name}"))
        stride *= slide.outputs
    return dimensions
