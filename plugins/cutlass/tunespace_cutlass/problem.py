"""A GEMM problem as one of CUTLASS's operators, and its tensors in the order of dimensions that CUTLASS wants."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Literal

from tvm.ir import Expr, Var

from tunespace.kit import Axes, GemmProblem, View, coordinates, ir, place_values, size_of


@dataclass(frozen=True, eq=False)
class Tensor:
    """A view with its axes grouped into CUTLASS's dimensions. A dimension without axes has extent 1."""

    view: View
    dimensions: Sequence[Axes]

    @property
    def dtype(self) -> str:
        return self.view.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(size_of, self.dimensions))

    @cached_property
    def strides(self) -> tuple[int, ...]:
        """The stride of each dimension, in elements. The tuple is empty if the view has no such strides."""
        return self.view.strides(*self.dimensions) or ()

    @property
    def is_compact(self) -> bool:
        steps = zip(place_values(self.shape), self.shape, strict=True)
        return self.strides == tuple(step * (size > 1) for step, size in steps)

    def axes_at(self, indices: Sequence[Expr]) -> dict[Var, Expr]:
        """The value of each axis, from an index into each dimension. An index that is out of range wraps round."""
        pairs = zip(self.dimensions, indices, strict=True)
        return {var: value for axes, index in pairs for var, value in coordinates(axes, index, wrap=True).items()}


@dataclass(frozen=True)
class Conv2d:
    """A forward convolution in CUTLASS's letters: an image NHWC and a filter KRSC give a result NPQK.

    CUTLASS describes both gradients by the forward convolution that they belong to.
    """

    n: int
    h: int
    w: int
    c: int
    k: int
    r: int
    s: int
    p: int
    q: int
    padding: tuple[int, int]
    stride: tuple[int, int]
    dilation: tuple[int, int]


@dataclass(frozen=True, eq=False)
class Operation:
    """The tensors of a `gemm` are batch x M x K, batch x N x K and batch x M x N. The other kinds have a `conv`."""

    kind: Literal["gemm", "fprop", "dgrad", "wgrad"]
    """A product, a forward convolution, the gradient of its image, or the gradient of its weight."""
    gemm: GemmProblem
    a: Tensor
    b: Tensor
    out: Tensor
    conv: Conv2d | None = None

    @property
    def is_integer(self) -> bool:
        return not ir.is_float(self.a.dtype)

    @property
    def sum_type(self) -> str:
        return "int32" if self.is_integer else "float32"

    @cached_property
    def extents(self) -> tuple[int, int, int, int]:
        """The sizes of batch, M, N and K in the product, or in the product that a convolution implies."""
        if (conv := self.conv) is None:
            return self.gemm.extents
        pixels, taps = conv.n * conv.p * conv.q, conv.r * conv.s
        return {
            "fprop": (1, pixels, conv.k, taps * conv.c),
            "dgrad": (1, conv.n * conv.h * conv.w, conv.c, max(1, taps // prod(conv.stride)) * conv.k),
            "wgrad": (1, conv.k, taps * conv.c, pixels),
        }[self.kind]
