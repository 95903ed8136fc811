"""The micro-kernel of both products: a tile of sums that stays in registers."""

from dataclasses import dataclass

import tvm.tirx.script.builder as T
from tvm.ir import Expr, Var

from tunespace_attention.cpu.vectors import Index, element, load, multiply_add, registers, repeated


@dataclass(frozen=True)
class Matrix:
    """One factor of a product. Its element `i` of step `k` lies at `start + i * stride + k * step`."""

    buffer: Var
    start: Index
    step: int
    stride: int = 1


def multiply(
    scalars: Matrix, vectors: Matrix, steps: Index, shape: tuple[int, int], lanes: int
) -> list[tuple[int, int, Expr]]:
    """Sum `scalars[i] * vectors[j]` over the steps, for a tile of `shape` scalars by vectors. Gives (i, j, sum)."""
    height, width = shape
    sums = [registers(width, lanes, 0) for _ in range(height)]
    with T.serial(steps) as step:
        start = vectors.start + step * vectors.step
        row = [T.Bind(load(vectors.buffer, start + j * lanes, lanes)) for j in range(width)]
        for i in range(height):
            scalar = element(scalars.buffer, scalars.start + step * scalars.step + i * scalars.stride)
            factor = T.Bind(repeated(scalar, lanes))
            for total, vector in zip(sums[i], row, strict=True):
                total.set(multiply_add(factor, vector, total.value))
    return [(i, j, sums[i][j].value) for i in range(height) for j in range(width)]
