"""An estimate of a tiling's time, in cycles. It only has to put the best few near the front."""

from math import ceil, log2, prod

from tunespace.api import ir
from tunespace_hopper_wgmma.instruction import ROW_BYTES
from tunespace_hopper_wgmma.problem import Matrix
from tunespace_hopper_wgmma.tiling import Tiling, ceil_div

# Fitted to timings on an H100. Rates are in bytes a cycle, and the rest in cycles.
_BLOCK_FETCH_RATE = 70
_BLOCK_RECEIVE_RATE = 72
_BLOCK_STORE_RATE = 64
_L2_RATE = 9000
_MEMORY_RATE = 1700
_LAUNCH = 4000
_LOAD_LATENCY = 800
_MULTICAST_LATENCY = 450
_CLUSTER_BARRIERS = 6000
_DEEP = 12  # stages; more hide no further latency


def _slowest(*times: float) -> float:
    """The maximum, and a little more where others come close: units that are nearly saturated also stall."""
    return sum(x**5 for x in times) ** (1 / 5)


def estimate(tiling: Tiling) -> float:
    problem = tiling.problem
    mainloop = ceil_div(problem.k_steps, tiling.split_k) * _step(tiling)
    epilogue = _epilogue(tiling)
    if tiling.pingpong:
        busy = mainloop + epilogue + (tiling.waves - 1) * _slowest(mainloop, (mainloop + epilogue) / 2)
    else:
        busy = tiling.waves * (mainloop + epilogue)  # whole waves: a few tiles more may cost a whole one
    return (_LAUNCH + _gather(tiling) + _slowest(busy, _memory(tiling))) * _taste(tiling)


def _step(tiling: Tiling) -> float:
    """One stage: multiplying it, loading it into one block, loading it into all, and waiting for it."""
    problem, m, n = tiling.problem, tiling.tile_m, tiling.tile_n
    multiply: float = m // 64 * max(2 * n, 64 + n)  # a narrow wgmma waits for shared memory
    if problem.wgmma.promotes:
        multiply *= 1.1 if tiling.consumers > 1 and not tiling.pingpong else 1.6
    # TMA fetches a line that starts inside a sector of L2 at less than half the rate.
    a_lines, b_lines = (
        rows * (1 if _line_stride(matrix) % 32 == 0 else 2.4)
        for rows, matrix in ((m / tiling.cluster_n, problem.a), (n / tiling.cluster_m, problem.b))
    )
    blocks = min(tiling.blocks, tiling.target.cores)
    fetch = (a_lines + b_lines) * ROW_BYTES / min(_BLOCK_FETCH_RATE, _L2_RATE / blocks)
    receive = tiling.stage_bytes / _BLOCK_RECEIVE_RATE  # multicast saves fetching, and not receiving
    latency = _LOAD_LATENCY + _MULTICAST_LATENCY * log2(tiling.cluster_m * tiling.cluster_n)
    return _slowest(multiply, fetch, receive, latency / (tiling.stages - 1.5))


def _line_stride(matrix: Matrix) -> int:
    return max(matrix.row_stride, matrix.column_stride) * ir.bytes_of(matrix.dtype)


def _epilogue(tiling: Tiling) -> float:
    elements = tiling.tile_m * tiling.columns
    stores = elements * tiling.out_bytes / _BLOCK_STORE_RATE * (1 if tiling.is_staged and tiling.chunk > 16 else 2)
    lanes = 64 if tiling.pingpong or tiling.consumers == 1 else 100  # one warp cannot keep a scheduler busy
    arithmetic = elements * (2 + tiling.problem.epilogue_cost) / lanes
    chunks = tiling.slabs * tiling.columns // tiling.chunk
    waits = _LOAD_LATENCY * (ceil(chunks / tiling.chunks_ahead) - 1) * tiling.epilogue.streams
    exchange = _CLUSTER_BARRIERS + 4 * tiling.tile_m * tiling.tile_n / 32 if tiling.split_k > 1 else 0
    return 300 + _slowest(stores, arithmetic) + waits + exchange


def _memory(tiling: Tiling) -> float:
    problem = tiling.problem
    batch, m, n, k = problem.extents
    taps = problem.window.taps if problem.window else 1
    operands = (m * k / taps + n * k) * problem.wgmma.element_bytes
    return batch * (operands + m * n * tiling.out_bytes * (1 + tiling.epilogue.streams)) / _MEMORY_RATE


def _gather(tiling: Tiling) -> float:
    _, m, _, k = tiling.problem.extents
    return (
        0
        if tiling.problem.gathered is None
        else _LAUNCH + 1.5 * m * k * tiling.problem.wgmma.element_bytes / _MEMORY_RATE
    )


def _taste(tiling: Tiling) -> float:
    """Rank the lesser knobs' usual values first, so that the first candidates differ in what matters most."""
    # A wave reads least when it is square.
    clusters = min(tiling.blocks // tiling.cluster, prod(tiling.units))
    square = (clusters * tiling.tile_n * tiling.cluster_n / (tiling.tile_m * tiling.cluster_m)) ** 0.5
    matters = tiling.waves > 1 and tiling.units[1] > 1
    off_square = abs(log2(min(tiling.raster, tiling.units[0]) / min(square, tiling.units[0]))) if matters else 0
    shallow = tiling.has_room_for_a_stage and tiling.stages < min(_DEEP, tiling.waves * tiling.problem.k_steps)
    return 1 + 0.05 * (off_square > 0.5) + 0.02 * off_square + 0.05 * shallow + 0.05 * (tiling.cluster > 2)
