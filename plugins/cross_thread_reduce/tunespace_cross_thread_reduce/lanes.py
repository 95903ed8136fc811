"""How the threads of a block divide between the rows of a reduction and its length."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import gcd, prod

from tvm import s_tir
from tvm.s_tir import Schedule
from tvm.s_tir.schedule import ExprRV, LoopRV, SBlockRV

from tunespace.api import Block, Declined, Target
from tunespace.kit import choose, find_contraction, ir, thread_options

_MATRIX_SIDE = 8  # from here on in both M and N, reusing operands matters more than splitting the sum


@dataclass(frozen=True)
class Lanes:
    """`width` threads share each of a block's `rows`."""

    width: ExprRV | int
    rows: ExprRV | int
    along: str
    """The thread axis that runs along the reduction."""
    across: str


def refusal(block: Block) -> Declined | None:
    """Why the threads of a block should not share this one, if they should not."""
    if not block.reduction_loops:
        return Declined("has no reduction")
    if block.stmt.init is None:
        return Declined("adds to its output's earlier values")
    if length(block.stmt) < 2:
        return Declined("reduces a single element")
    con = find_contraction(block.stmt)
    batch, m, n, k = (1, 1, 1, 1) if isinstance(con, Declined) else con.extents
    if min(m, n) >= _MATRIX_SIDE and batch * m * n > k:
        return Declined("is a matrix product with more results than terms, which tiling serves better")
    return None


def length(stmt: s_tir.SBlock) -> int:
    return prod(int(axis.dom.extent) for axis in ir.reduced_axes(stmt))


def _is_contiguous(stmt: s_tir.SBlock) -> bool:
    """Whether the reduction runs along the last dimension of the largest tensor that it reads."""
    largest = max(ir.loads(stmt.body), key=lambda load: prod(ir.shape_of(load.source)))
    moving = [index for index, size in zip(largest.indices, ir.shape_of(largest.source), strict=True) if size > 1]
    return bool(moving) and any(axis.var in ir.variables(moving[-1]) for axis in ir.reduced_axes(stmt))


def sample_lanes(sch: Schedule, stmt: s_tir.SBlock, rows: int, threads: Sequence[int], target: Target) -> Lanes:
    """Put threadIdx.x on whichever way memory is contiguous, so that a warp's loads coalesce."""
    terms = length(stmt)
    if _is_contiguous(stmt):
        widths = thread_options(threads, terms, target)
        per_thread = 4 if rows < target.cores else 16
        guess = min(widths, key=lambda width: abs(width - terms / per_thread))
        stacked = [count for count in (1, 2, 4, 8) if count * max(widths) <= target.max_threads and rows % count == 0]
        return Lanes(choose(sch, widths, guess), choose(sch, stacked, 1), "threadIdx.x", "threadIdx.y")
    columns = [count for count in (8, 16, 32) if count <= min(rows, target.max_threads // 2)] or [min(rows, 7)]
    fitting = [count for count in (2, 4, 8, 16, 32) if count * max(columns) <= target.max_threads]
    depths = [count for count in fitting if count < 2 * terms] or [1]
    return Lanes(choose(sch, depths, depths[-1]), choose(sch, columns, columns[-1]), "threadIdx.y", "threadIdx.x")


def bind_rows(sch: Schedule, loops: Sequence[LoopRV], lanes: Lanes) -> LoopRV:
    """Spread the rows over the grid. Returns the loop over a block's own rows."""
    grid, row = sch.split(sch.fuse(*loops), [None, lanes.rows])
    sch.bind(grid, "blockIdx.x")
    sch.bind(row, lanes.across)
    return row


def bind_terms(sch: Schedule, block: SBlockRV, loops: Sequence[LoopRV], lanes: Lanes) -> None:
    """Have each thread fold every `width`-th run of terms; TVM then combines the threads' results."""
    run = _run(sch.get(block), lanes)
    steps, lane, inner = sch.split(sch.fuse(*loops), [None, lanes.width, run])
    sch.reorder(lane, steps, inner)
    sch.bind(lane, lanes.along)


def _run(stmt: s_tir.SBlock, lanes: Lanes) -> int:
    """Consecutive terms for a thread: enough narrow elements that a warp still reads whole cache lines."""
    narrowest = min(ir.bytes_of(ir.dtype_of(load)) for load in ir.loads(stmt.body))
    return gcd(max(1, 4 // narrowest), length(stmt)) if lanes.along == "threadIdx.x" else 1
