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
)
from tunespace_tensorcore_wmma.groups import needs_sm
from tunespace_tensorcore_wmma.mma import ptx
from tunespace_tensorcore_wmma.mma.kernel import mma_function, runs_along_k
from tunespace_tensorcore_wmma.mma.tiling import Tiling

Match = tuple[FusedContraction, Contraction, list[Var]]


@dataclass(frozen=True)
class PipelinedMma(KernelRule):
    """Compute a product or a convolution, with its epilogue, on `mma.sync`, from a ring of asynchronous copies."""

    name: str = "mma-pipeline"
    tiles: tuple[int, ...] = (32, 64, 128, 256)
    """Rows, and columns, of a block's tile. Powers of two, from 16."""
    warp_tiles: tuple[int, ...] = (16, 32, 64)
    """Rows, and columns, of a warp's tile. Powers of two, from 16."""
    depth_bytes: tuple[int, ...] = (64, 128, 256)
    """Of K, in one stage. Powers of two, from 64."""
    stages: tuple[int, ...] = (2, 3, 4, 6)
    """Tiles of each operand in shared memory. At least 2."""

    promise = 45
    family_suffix = "mma"

    def __post_init__(self) -> None:
        for name, least in (("tiles", ptx.FRAGMENT), ("warp_tiles", ptx.FRAGMENT), ("depth_bytes", 64)):
            if not (values := getattr(self, name)) or any(x < least or x.bit_count() != 1 for x in values):
                raise ValueError(f"{name} must be powers of two, from {least}")
        if min(self.stages, default=0) < 2:
            raise ValueError("stages must be at least 2")

    def serves(self, target: Target) -> bool | Declined:
        return needs_sm(target, ptx.LEAST_SM)

    def match(self, func: tirx.PrimFunc, context: Context) -> Match | Declined:
        if isinstance(fused := find_fused_contraction(func), Declined):
            return fused
        con, dtype = fused.contraction.along_rows(), fused.contraction.a.dtype
        if dtype not in ptx.SUM_TYPES or con.b.dtype != dtype:
            return Declined(f"its operands are {dtype} and {con.b.dtype}; needs {' or '.join(ptx.SUM_TYPES)} for both")
        if (total := ir.dtype_of(fused.total)) not in (ptx.SUM_TYPES[dtype], *[dtype] * ir.is_float(dtype)):
            return Declined(f"it sums {dtype} in {total}; sum in {ptx.SUM_TYPES[dtype]}")
        if not (con.m and con.n and con.k):
            return Declined("an operand is a vector")
        for operand, axes in ((con.a, con.m), (con.b, con.n)):
            along_k = runs_along_k(operand, con.k, axes)
            if not along_k and dtype == "int8":
                return Declined(f"{operand.buffer.name} is not contiguous along K, which ldmatrix needs of int8")
            if not operand.has_vectors((con.k if along_k else axes)[-1], ptx.VECTOR_BYTES // ir.bytes_of(dtype)):
                return Declined(f"the rows of {operand.buffer.name} are not whole vectors of {ptx.VECTOR_BYTES} bytes")
        return fused, con, list(func.params)

    def knobs(self, match: Match, context: Context) -> KnobSpace:
        def allowed(knobs: Knobs) -> bool | Declined:
            tiling = _tiling(match, knobs)
            if max(tiling.rows, tiling.columns) * ir.bytes_of(tiling.con.a.dtype) > tiling.threads * ptx.VECTOR_BYTES:
                return Declined("the block has fewer threads than a row of its tile has vectors")
            return tiling.allowed(context.target)

        values = {"rows": self.tiles, "columns": self.tiles, "depth_bytes": self.depth_bytes, "stages": self.stages}
        values |= {"warp_rows": self.warp_tiles, "warp_columns": self.warp_tiles}
        return KnobSpace(values, allowed, lambda x: _tiling(match, x).cost(context.target))

    def lower(self, match: Match, knobs: Knobs, context: Context) -> Lowered:
        return Lowered(tvm.IRModule({"main": mma_function(match[0], _tiling(match, knobs), match[2])}))


def _tiling(match: Match, knobs: Knobs) -> Tiling:
    return Tiling(match[1], **{name: int(x) for name, x in knobs.items()})
