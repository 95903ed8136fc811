"""The kernel rule."""

from dataclasses import dataclass

import tvm
from tvm import tirx
from tvm.ir import Var

from tunespace.api import (
    Context,
    Contraction,
    Declined,
    FusedContraction,
    KernelRule,
    Knobs,
    KnobSpace,
    Lowered,
    Target,
    find_fused_contraction,
    ir,
    require_positive,
)
from tunespace_simt_tiling.gemm.kernel import gemm_function
from tunespace_simt_tiling.gemm.tiling import LANES, Tiling

Match = tuple[FusedContraction, Contraction, list[Var]]


@dataclass(frozen=True)
class RegisterGemm(KernelRule):
    """Compute a float32 product, with its epilogue, in register tiles fed from double-buffered shared memory."""

    name: str = "simt-gemm"
    tiles: tuple[int, ...] = (32, 64, 128, 256)
    """Rows, and columns, of a block's tile."""
    depths: tuple[int, ...] = (8, 16, 32)
    """Steps of K in shared memory. Multiples of 4."""
    thread_tiles: tuple[int, ...] = (4, 8, 16)
    """Rows, and columns, of a thread's tile. Multiples of 4."""

    promise = 32
    family_suffix = "gemm"

    def __post_init__(self) -> None:
        require_positive(self, "tiles", "depths", "thread_tiles")
        if any(x % LANES for x in (*self.depths, *self.thread_tiles)):
            raise ValueError(f"depths and thread_tiles must be multiples of {LANES}")

    def serves(self, target: Target) -> bool | Declined:
        return target.is_gpu or Declined("needs a GPU")

    def match(self, func: tirx.PrimFunc, context: Context) -> Match | Declined:
        if isinstance(fused := find_fused_contraction(func), Declined):
            return fused
        con = fused.contraction
        if {con.a.dtype, con.b.dtype, ir.dtype_of(fused.total)} != {"float32"}:
            return Declined("needs float32 operands and sums")
        if not (con.m and con.n and con.k):
            return Declined("an operand is a vector")
        if fused.padded:
            return Declined("an operand is padded")
        return fused, con.along_rows(), list(func.params)

    def knobs(self, match: Match, context: Context) -> KnobSpace:
        values = {"rows": self.tiles, "columns": self.tiles, "depth": self.depths}
        return KnobSpace(
            {**values, "thread_rows": self.thread_tiles, "thread_columns": self.thread_tiles},
            constraint=lambda x: _tiling(match, x).allowed(context.target),
            prior=lambda x: _tiling(match, x).cost(context.target),
        )

    def lower(self, match: Match, knobs: Knobs, context: Context) -> Lowered:
        return Lowered(tvm.IRModule({"main": gemm_function(match[0], _tiling(match, knobs), match[2])}))


def _tiling(match: Match, knobs: Knobs) -> Tiling:
    return Tiling(match[1], **{name: int(x) for name, x in knobs.items()})
