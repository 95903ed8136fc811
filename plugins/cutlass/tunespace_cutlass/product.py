"""A GEMM problem as CUTLASS's plain `gemm`: a batch of products of matrices."""

from tunespace.api import Declined, Target
from tunespace.kit import GemmProblem, ir
from tunespace_cutlass.problem import Operation, Tensor


def as_product(gemm: GemmProblem, target: Target) -> Operation | Declined:
    if not gemm.k:
        return Declined("is neither a product of matrices nor a two-dimensional convolution")
    a, b = Tensor(gemm.a, (gemm.batch, gemm.m, gemm.k)), Tensor(gemm.b, (gemm.batch, gemm.n, gemm.k))
    for operand in (a, b):
        name = operand.view.buffer.name
        if 1 not in operand.strides[1:] or min(operand.strides) < 0:
            return Declined(f"{name} is not a batch of matrices by rows or by columns; copy it into one")
        if not is_by_rows(operand) and not ir.is_float(operand.dtype):
            return Declined(f"{name} is not contiguous along K, which 8-bit products need; use dense")
    if a.shape[0] > (limit := target.max_extents["blockIdx.z"]):
        return Declined(f"has more than {limit} products in its batch")
    return Operation("gemm", gemm, a, b, Tensor(gemm.c, (gemm.batch, gemm.m, gemm.n)))


def is_by_rows(matrix: Tensor) -> bool:
    return matrix.strides[2:3] == (1,)


def leading_dimension(matrix: Tensor) -> int:
    """The stride between rows, or between columns. A single row has no stride, so its length stands in."""
    return (matrix.strides[1] or matrix.shape[2]) if is_by_rows(matrix) else matrix.strides[2]
