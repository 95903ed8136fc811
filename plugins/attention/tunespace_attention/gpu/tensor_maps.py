"""The descriptors through which TMA reads the queries, keys and values where they lie."""

from dataclasses import dataclass

from tvm.ir import Expr

from tunespace.kit import Axis, Linear, common_divisor, encode_tensor_map, ir
from tunespace_attention.gpu.problem import PIECE
from tunespace_attention.problem import Tensor

PANEL_COLUMNS = 64
"""The width of one copy: 128 bytes, which is the span of the swizzle."""

_NO_INTERLEAVE, _SWIZZLE_128B, _L2_PROMOTION_128B, _FILL_WITH_ZEROS = 0, 3, 2, 0


@dataclass(frozen=True)
class TensorMap:
    """A tensor in the dimensions (column, head, row, rest).

    TMA has five dimensions at most, and a tensor may have any number of axes. So the last dimension stands for them
    all: its stride is their greatest common divisor, and a kernel's coordinate along it is an offset over that `unit`.
    """

    tensor: Tensor
    column: Axis
    row: Axis
    box_rows: int
    box_heads: int = 1
    head: Axis | None = None

    @property
    def _rest(self) -> Linear:
        layout = self.tensor.layout
        others = {axis: stride for axis, stride in layout.factors.items() if axis not in (self.column, self.row)}
        return Linear(others, layout.offset)

    @property
    def unit(self) -> int:
        return common_divisor(self._rest.offset, *self._rest.factors.values()) or PIECE

    def _stride(self, axis: Axis | None, extent: int) -> int:
        return self.tensor.layout[axis] if axis is not None and extent != 1 else PIECE

    @property
    def is_possible(self) -> bool:
        return self._stride(self.head, self.box_heads) > 0 and self._stride(self.row, self.row.extent) > 0

    def encode(self, address: Expr) -> Expr:
        """In TVM's IR builder: encode the map on the host, and return what the kernel takes for it."""
        extents = [self.column.extent, self.box_heads, self.row.extent, self._rest.bounds[1] // self.unit + 1]
        strides = [self._stride(self.head, self.box_heads), self._stride(self.row, self.row.extent), self.unit]
        numbers = [*extents, *(stride * ir.bytes_of(self.tensor.dtype) for stride in strides)]
        numbers += [PANEL_COLUMNS, self.box_heads, self.box_rows, 1, *[1] * len(extents)]
        numbers += [_NO_INTERLEAVE, _SWIZZLE_128B, _L2_PROMOTION_128B, _FILL_WITH_ZEROS]
        return encode_tensor_map(address, "uint16", len(extents), numbers)
