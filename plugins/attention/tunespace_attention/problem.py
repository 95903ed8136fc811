"""Attention as the kernels see it, whatever the function that it was read from looked like."""

from dataclasses import dataclass
from functools import cached_property

from tvm import tirx
from tvm.ir import Expr, Var

from tunespace.kit import Axes, Axis, Linear, ir, size_of


@dataclass(frozen=True, eq=False)
class Tensor:
    """A parameter that is read or written in place, or else queries that the function computes."""

    buffer: Var
    layout: Linear
    """The offset of an element from the start of the buffer, in elements."""
    value: Expr | None = None
    """A computed element, in 16 bits. The buffer is then no parameter, and only says how they would be stored."""

    @property
    def dtype(self) -> str:
        return ir.dtype_of(self.buffer)


@dataclass(frozen=True, eq=False)
class Mask:
    """The keys that a row sees: those from `first` up to `end` for which `keys` holds. The others score -infinity."""

    first: Expr
    end: Expr
    """Like `first`, an int32 between 0 and the number of keys. Both may depend on the row, and on tensors."""
    keys: Expr | None = None
    """A condition on the key and the batch alone, such as a padding mask."""


@dataclass(frozen=True, eq=False)
class Attention:
    """For each batch and each row, an average of the values, weighted by the softmax of the row's scores.

    A batch is one set of keys and values. Its rows are each `position` of each of the `heads` that share that set.
    The variables of all the axes are int32.
    """

    parameters: tuple[Var, ...]
    batch: Axes
    heads: Axes
    position: Axis
    key: Axis
    depth: Axis
    """The axis along which a query and a key are multiplied."""
    column: Axis
    """The axis along a value, and along a row of the result."""
    q: Tensor
    k: Tensor
    v: Tensor
    out: Tensor
    product: Var
    """Stands for a query's product with a key, in float32."""
    score: Expr
    """A float32 expression of `product`, the batch, the row, the key and other parameters."""
    scale: float
    """The softmax is of `score * scale`. The scale is positive, so a kernel may apply it after taking the maximum."""
    mask: Mask
    average: Var
    """Stands for the weighted sum of the values over the sum of the weights. It is NaN in a row that sees no key."""
    total: Var
    """Stands for the sum of the weights, at any positive scale: `result` only asks whether it is 0, or NaN."""
    result: Expr
    """An element of `out`, from `average`, `total`, the batch, the row, the column and other parameters."""
    rounds_weights: bool
    """Whether the function rounds its weights to 16 bits before the second product, as tensor cores must."""

    @property
    def batches(self) -> int:
        return size_of(self.batch)

    @property
    def group(self) -> int:
        """The number of heads that share their keys."""
        return size_of(self.heads)

    @property
    def rows(self) -> int:
        """The number of rows in one batch."""
        return self.group * self.position.extent

    @property
    def axes(self) -> Axes:
        return (*self.batch, *self.heads, self.position, self.key, self.depth, self.column)

    @cached_property
    def row_bounds(self) -> tuple[bool, bool]:
        """Whether the first key, and whether the end of the keys, moves with the position."""
        first, end = (self.position.var in ir.variables([bound]) for bound in (self.mask.first, self.mask.end))
        return first, end

    def keys_seen(self, first_position: int, last_position: int) -> int:
        """About how many keys some consecutive positions see between them. Bounds that tensors give count as open."""
        return max(0, self._bound(self.mask.end, last_position, True) - self._bound(self.mask.first, first_position))

    def _bound(self, bound: Expr, position: int, is_end: bool = False) -> int:
        at = {axis.var: tirx.const(0, "int32") for axis in (*self.batch, *self.heads)}
        at[self.position.var] = tirx.const(position, "int32")
        value = ir.constant(ir.analyzer_for([]).simplify(ir.substitute([bound], at)[0]))
        return self.key.extent * is_end if value is None else value
