"""The micro-kernel of both products: a tile of sums that stays in registers."""

from collections.abc import Iterator
from dataclasses import dataclass

import tvm.tirx.script.builder as T
from tvm.ir import Expr, Var

from tunespace_attention.cpu.vectors import Index, element, load, registers, repeated

UNROLL = 2
"""Steps in one turn of the innermost loop."""


@dataclass(frozen=True)
class Matrix:
    """One factor of a product. Its element `i` of step `k` lies at `start + i * stride + k * step`."""

    buffer: Var
    start: Index
    step: int
    stride: int = 1


def multiply(
    scalars: Matrix, vectors: Matrix, steps: Index, shape: tuple[int, int], lanes: int
) -> Iterator[tuple[int, int, Expr]]:
    """Sum `scalars[i] * vectors[j]` over the steps, for a tile of `shape` scalars by vectors. Gives (i, j, sum)."""
    height, width = shape
    sums = registers(height * width, lanes, 0)

    def one_step(step: Index) -> None:
        row = [
            T.Bind(load(vectors.buffer, vectors.start + step * vectors.step + j * lanes, lanes)) for j in range(width)
        ]
        for i in range(height):
            scalar = element(scalars.buffer, scalars.start + step * scalars.step + i * scalars.stride)
            factor = T.Bind(repeated(scalar, lanes))
            for index, vector in enumerate(row, i * width):
                T.buffer_store(sums, factor * vector + element(sums, index), [index])

    with T.serial(steps) as step:
        one_step(step)
    return ((i, j, element(sums, i * width + j)) for i in range(height) for j in range(width))
