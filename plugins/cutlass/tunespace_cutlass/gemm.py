"""Recognise a batch of matrix products."""

from tunespace.api import Declined, FusedContraction
from tunespace_cutlass.problem import Problem, Tensor

_MAX_BATCH = 65535  # the grid's third dimension


def find_gemm(fused: FusedContraction) -> Problem | Declined:
    con = fused.contraction
    if fused.padded or not con.k:
        return Declined("is neither a product of matrices nor a two-dimensional convolution")
    con = con.along_rows()  # CUTLASS writes rows
    a = Tensor(con.a.buffer, con.a.indices, (con.batch, con.m, con.k))
    b = Tensor(con.b.buffer, con.b.indices, (con.batch, con.n, con.k))
    for operand in (a, b):
        if operand.strides is None or min(operand.strides) < 0 or 1 not in operand.strides[1:]:
            return Declined(f"{operand.buffer.name} is not a batch of matrices by rows or by columns; copy it into one")
        if not is_by_rows(operand) and "int" in operand.dtype:
            return Declined(f"{operand.buffer.name} is not contiguous along K, which 8-bit products need; use dense")
    if a.shape[0] > _MAX_BATCH:
        return Declined(f"has more than {_MAX_BATCH} products in its batch")
    return Problem("gemm", fused, a, b, Tensor(con.c.buffer, con.c.indices, (con.batch, con.m, con.n)))


def is_by_rows(matrix: Tensor) -> bool:
    return matrix.strides is not None and matrix.strides[2] == 1


def leading_dimension(matrix: Tensor) -> int:
    """A single row is never stepped over, so its own length stands in."""
    assert matrix.strides is not None
    return (matrix.strides[1] or matrix.shape[2]) if is_by_rows(matrix) else matrix.strides[2]
