"""What both kernels share: N is cut into strips of columns, and a strip's sums go through the epilogue."""

from dataclasses import dataclass
from math import ceil, lcm

import tvm.tirx.script.builder as T
from tvm import tirx
from tvm.ir import Expr, Var

from tunespace.api import Declined
from tunespace.kit import Config, ir
from tunespace_cpu_tiling.building import Index
from tunespace_cpu_tiling.quantized.problem import CodedProblem

_MOST_TERM_BYTES = 4 << 20
_PER_LOOKUP = {16: 2, 8: 7}  # instructions, by the lanes of a vector. With 8, the table takes two registers


@dataclass(frozen=True)
class StripConfig(Config[CodedProblem]):
    columns: int
    """Columns in the tile of sums that stays in registers."""
    strip: int
    """About how many columns a task has."""
    lookup: bool
    """Whether a code is looked up in a table of its group's 16 weights. Otherwise each is decoded by itself."""

    @property
    def width(self) -> int:
        """The columns of a task: whole tiles and whole vectors, shared out about evenly."""
        n, unit = self.problem.gemm.column.extent, lcm(self.columns, self.problem.lanes)
        return ceil(n / ceil(n / self.strip) / unit) * unit

    @property
    def strips(self) -> int:
        return ceil(self.problem.gemm.column.extent / self.width)

    @property
    def term_bytes(self) -> int:
        """The size of a task's copy of its terms."""
        return 4 * self.width * self.problem.gemm.weight.group.extent * len(self.problem.terms)

    @property
    def decoding_steps(self) -> float:
        """About how many instructions it takes to decode one vector of weights."""
        value, chunk = self.problem.gemm.weight.value, self.problem.chunk
        conversions = sum(ir.is_float(ir.dtype_of(cast)) for cast in ir.find_all([value], tirx.Cast))
        arithmetic = conversions + len(ir.find_all([value], tirx.Add, tirx.Sub, tirx.Mul))
        if not self.lookup:  # a shift and a mask come first, and a table in memory is read lane by lane
            return 2 + arithmetic + chunk.lanes * len(ir.loads([value]))
        return _PER_LOOKUP[chunk.lanes] + 16 / chunk.size * arithmetic

    def check(self) -> bool | Declined:
        return self.term_bytes <= _MOST_TERM_BYTES or Declined("a task's terms would be larger than any cache")

    def tiles_from(self, first_column: Expr) -> Expr:
        """How many tiles the strip that starts at this column has."""
        columns = tirx.min(self.width, self.problem.gemm.column.extent - first_column)
        return T.Bind((columns + (self.columns - 1)) // self.columns)


def store_results(problem: CodedProblem, sums: Var, offset: Index, row: Expr, first_column: Expr) -> None:
    """Apply the epilogue to a vector of sums along a row, and store the results that lie within N."""
    gemm, lanes = problem.gemm, problem.lanes
    whole, rest = divmod(gemm.column.extent, lanes)
    for count, applies in ((lanes * bool(whole), first_column < whole * lanes), (rest, first_column >= whole * lanes)):
        if count:
            with ir.where([applies, first_column < gemm.column.extent]), T.vectorized(count) as lane:
                total = tirx.BufferLoad(sums, [offset + lane])
                at = {gemm.row.var: row, gemm.column.var: first_column + lane, gemm.total: total}
                value, *indices = ir.substitute_cast([gemm.epilogue, *gemm.output.indices], at)
                T.buffer_store(gemm.output.buffer, value, indices)
