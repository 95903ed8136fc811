"""A product of activations with a weight that is decoded from small integers, as `find_quantized_gemm` reads it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce

import tvm_ffi
from tvm import tirx
from tvm.ir import Expr, TensorLoad, Var

from tunespace.api import Preparation
from tunespace.kit import ir
from tunespace.kit.axes import Axis, Linear, analyzer_over, with_simple_divisions
from tunespace.kit.contraction import Operand

WORD_BITS = 32
CodeSource = Callable[[Var, Var, int], tuple[Expr, Expr]]
"""Takes a word's two indices and the number of a code in that word, and gives that code's column and depth."""


@dataclass(frozen=True, eq=False)
class CodedWeight:
    """A matrix in which each element follows from a *code* of a few bits, and from *terms* such as a scale.

    A *group* is a run of elements along the depth that share their terms.
    """

    bits: int
    """The width of a code: 4 or 8. The code of a plain weight is the float itself, and has that float's width."""
    code: Var
    """Stands for the code in `value`. It is an int32 from 0 to `2**bits - 1`, unless the weight is plain."""
    stored_code: Expr
    """How the function reads the code, in terms of the product's column and depth."""
    group: Axis
    """Counts the groups of one column."""
    terms: Mapping[Var, Expr]
    """What each further variable of `value` stands for, in terms of the column and the group."""
    value: Expr
    """The element, with every rounding that the function makes. It may look the code up in a parameter."""
    tensor: Var
    """The parameter that holds the codes."""
    is_in_order: bool
    """Whether `tensor` is a column's codes after another's, in order of depth, with the first in the lowest bits."""
    is_constant: bool
    """Whether everything that the weight is made from is a constant."""
    packing: Preparation | None
    """Makes codes that are in order, as uint32 words, in the place of `tensor`. None if that cannot be prepared."""

    @property
    def is_plain(self) -> bool:
        return ir.is_float(ir.dtype_of(self.code))


@dataclass(frozen=True, eq=False)
class RowSum:
    """A sum along one row of the activations, such as the sum of squares of a norm."""

    total: Var
    term: Expr
    """One term, from the product's row and depth, and from the totals of earlier sums."""


@dataclass(frozen=True, eq=False)
class QuantizedGemm:
    """`output = epilogue(sum over depth of activation * weight.value)`, for each row and each column.

    The three axes have int32 variables. Each stands for all of the function's own axes of that role.
    """

    parameters: tuple[Var, ...]
    row: Axis
    column: Axis
    depth: Axis
    activation: Expr
    """The left factor, from the row, the depth and the totals of `row_sums`."""
    row_sums: tuple[RowSum, ...]
    weight: CodedWeight
    total: Var
    """Stands for the finished sum in `epilogue`, and has the type that the function sums in."""
    epilogue: Expr
    output: Operand

    @property
    def extents(self) -> tuple[int, int, int]:
        """M, N and K."""
        return self.row.extent, self.column.extent, self.depth.extent

    @property
    def group_size(self) -> int:
        return self.depth.extent // self.weight.group.extent

    def repacked(self, shape: tuple[int, int], source_of: CodeSource) -> Preparation:
        """Like `weight.packing`, where that exists, with the words in any shape and the codes in any order."""
        weight, axes = self.weight, (self.column, self.depth)
        return packed_codes(self.parameters, weight.tensor, weight.stored_code, weight.bits, axes, shape, source_of)

    @cached_property
    def activation_layout(self) -> Linear | None:
        """Where each activation lies in its tensor. It is None if they are computed, or are not evenly spaced."""
        load = self.activation
        return self._layout(load.source, list(load.indices)) if isinstance(load, TensorLoad) else None

    @cached_property
    def output_layout(self) -> Linear | None:
        return self._layout(self.output.buffer, list(self.output.indices))

    def _layout(self, buffer: Var, indices: list[Expr]) -> Linear | None:
        offset, axes = ir.flat_index(buffer, indices), (self.row, self.column, self.depth)
        # TVM finds no linear form through the casts of a function whose indices have 64 bits.
        wide = {axis.var: Axis(Var(axis.var.name, ir.dtype_of(offset)), axis.extent) for axis in axes}

        def without_cast(cast: tirx.Cast) -> Expr:
            return wide[cast.value].var if cast.value in wide else cast

        offset = tvm_ffi.structural_map([offset], (tirx.Cast, without_cast))[0]
        offset = ir.substitute([offset], {narrow: axis.var for narrow, axis in wide.items()})[0]
        if (found := Linear.of(analyzer_over([*wide.values()]).simplify(offset), [*wide.values()])) is None:
            return None
        return Linear({axis: found[wide[axis.var]] for axis in axes}, found.offset)


def packed_codes(
    parameters: Sequence[Var],
    tensor: Var,
    stored: Expr,
    bits: int,
    axes: tuple[Axis, Axis],
    shape: tuple[int, int],
    source_of: CodeSource,
) -> Preparation:
    """The codes as uint32 words, in the place of `tensor`. `stored` reads a code, from the two `axes`."""

    def word(line: Var, position: Var) -> Expr:
        own, variables = (Axis(line, shape[0]), Axis(position, shape[1])), [axis.var for axis in axes]
        sources = (dict(zip(variables, source_of(line, position, n), strict=True)) for n in range(WORD_BITS // bits))
        codes = (with_simple_divisions(ir.substitute([stored], source)[0], own) for source in sources)
        return reduce(tirx.bitwise_or, (code.astype("uint32") << (bits * n) for n, code in enumerate(codes)))

    return Preparation.of(parameters, tensor, shape, word)
