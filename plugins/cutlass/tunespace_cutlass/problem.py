"""A fused contraction as one of CUTLASS's operators, and its tensors in the order of dimensions that CUTLASS wants."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from math import prod
from typing import Literal

import tvm
from tvm.ir import Expr, Var

from tunespace.api import Axis, FusedContraction, ir

Dimension = tuple[Axis, ...]
"""The axes that are fused into it. Without any, its extent is 1."""

Operator = Literal["gemm", "fprop", "dgrad", "wgrad"]


@dataclass(frozen=True, eq=False)
class Tensor:
    buffer: Var
    indices: Sequence[Expr]
    """In terms of the dimensions' axes."""
    dimensions: Sequence[Dimension]

    @property
    def dtype(self) -> str:
        return ir.dtype_of(self.buffer)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(prod(x.extent for x in axes) for axes in self.dimensions)

    @cached_property
    def strides(self) -> tuple[int, ...] | None:
        """In elements; 0 for a dimension of extent 1. None unless each is evenly spaced from the buffer's start."""
        axes = [x for dimension in self.dimensions for x in dimension]
        linear = tvm.sym.detect_linear_equation(ir.flat_index(self.buffer, list(self.indices)), [x.var for x in axes])
        terms = [ir.constant(x) for x in linear]
        if len(terms) != len(axes) + 1 or None in terms or terms[-1]:
            return None
        of = {axis: term or 0 for axis, term in zip(axes, terms, strict=False)}
        if any(of[a] != of[b] * b.extent for x in self.dimensions for a, b in pairwise(x)):
            return None
        return tuple(of[x[-1]] if x else 0 for x in self.dimensions)

    @property
    def is_compact(self) -> bool:
        return self.strides == tuple(prod(self.shape[i + 1 :]) * (n > 1) for i, n in enumerate(self.shape))

    def axes_at(self, indices: Sequence[Expr]) -> dict[Var, Expr]:
        """Each axis, from an index in each dimension. One that is out of range wraps round."""
        values = {}
        for index, dimension in zip(indices, self.dimensions, strict=True):
            for j, axis in enumerate(dimension):
                value = index // prod(x.extent for x in dimension[j + 1 :]) % axis.extent
                values[axis.var] = value.astype(ir.dtype_of(axis.var))
        return values


@dataclass(frozen=True)
class Window:
    """Of the forward convolution, in CUTLASS's letters: an image NHWC and a filter KRSC give NPQK."""

    sizes: tuple[int, ...]
    """N, H, W, C, K, R, S, P and Q."""
    padding: tuple[int, int]
    stride: tuple[int, int]
    dilation: tuple[int, int]


@dataclass(frozen=True, eq=False)
class Problem:
    """A product's tensors are batch x M x K, batch x N x K and batch x M x N."""

    operator: Operator
    fused: FusedContraction
    a: Tensor
    b: Tensor
    out: Tensor
    window: Window | None = None

    @property
    def is_integer(self) -> bool:
        return not ir.is_float(self.a.dtype)

    @property
    def sum_type(self) -> str:
        return "int32" if self.is_integer else "float32"

    @cached_property
    def extents(self) -> tuple[int, int, int, int]:
        """Batch, M, N and K of the product, or of the one that a convolution implies."""
        if self.window is None:
            return self.out.shape[0], self.out.shape[1], self.out.shape[2], self.a.shape[2]
        n, h, w, c, k, r, s, p, q = self.window.sizes
        taps = max(1, r * s // prod(self.window.stride))
        return {
            "fprop": (1, n * p * q, k, r * s * c),
            "dgrad": (1, n * h * w, c, taps * k),
            "wgrad": (1, k, r * s * c, n * p * q),
        }[self.operator]
