"""The launch of one config, as a TIR function."""

from dataclasses import dataclass

import tvm.tirx.script.builder as T
from tvm import tirx
from tvm.ir import Expr, Var
from tvm.script.ir_builder import IRBuilder

from tunespace.kit import Axes, coordinates, ir, size_of
from tunespace_tensorcore_wmma.mma import ptx
from tunespace_tensorcore_wmma.mma.config import MmaConfig
from tunespace_tensorcore_wmma.mma.ptx import FRAGMENT, FRAGMENT_K_BYTES, VECTOR_BYTES, WARP

_BAND = 8  # rows of tiles that neighbouring blocks work down, so that they share both operands in L2
_BANK_VECTORS = 8  # 16-byte vectors that span all 32 banks of shared memory once


def mma_function(config: MmaConfig) -> tirx.PrimFunc:
    problem, (batch, down, across) = config.problem, config.problem.tile_grid(config.rows, config.columns)
    with IRBuilder() as builder:
        with (
            T.prim_func(s_tir=True),
            T.thread_binding(batch * down * across, thread="blockIdx.x") as block,
            T.thread_binding(config.threads, thread="threadIdx.x") as thread,
        ):
            shared = T.alloc_buffer((config.stages, config.stage_bytes), "uint8", scope="shared.dyn")
            place = _Place(config, shared, coordinates(problem.batch, block // (down * across)), thread)
            y, x = _tile_of(block % (down * across), down, across)
            warp, warps_across = thread // WARP, config.columns // config.warp_columns
            m = _Span(problem.m, y * config.rows, config.rows, warp // warps_across, config.warp_rows)
            n = _Span(problem.n, x * config.columns, config.columns, warp % warps_across, config.warp_columns)
            a, b = _Side(place, "a", m), _Side(place, "b", n)
            _write(place, _sums(config, a, b), m, n)
        return ir.main_function(problem.parameters, builder.get().body)


def _tile_of(number: Expr, down: int, across: int) -> tuple[Expr, Expr]:
    """The row and the column of the tile that a block computes."""
    top, within = number // (_BAND * across) * _BAND, number % (_BAND * across)
    height = tirx.min(down - top, _BAND) if down % _BAND else _BAND
    return T.Bind(top + tirx.truncmod(within, height)), T.Bind(tirx.truncdiv(within, height))


@dataclass(frozen=True)
class _Place:
    """What both operands need to know about the block and the thread."""

    config: MmaConfig
    shared: Var
    stack: dict[Var, Expr]
    """The values of the batch axes."""
    thread: Var


@dataclass(frozen=True)
class _Span:
    """A block's part of M or N, and a warp's part of that."""

    axes: Axes
    first: Expr
    size: int
    warp: Expr
    owned: int

    @property
    def fragments(self) -> int:
        return self.owned // FRAGMENT

    def start(self, fragment: Expr) -> Expr:
        return self.warp * self.owned + fragment * FRAGMENT

    def holds(self, offset: Expr) -> list[Expr]:
        """The condition for an offset to lie inside the matrix. It is empty where every tile is whole."""
        extent = size_of(self.axes)
        return [self.first + offset < extent] if extent % self.size else []


class _Side:
    """An operand on its way to registers. A tile lies in shared memory as it does in the tensor."""

    def __init__(self, place: _Place, name: str, span: _Span) -> None:
        config, self._operand = place.config, getattr(place.config.problem, name)
        self._place, self._name, self.span = place, name, span
        self._along_k = not config.problem.a_transposed if name == "a" else config.problem.b_transposed
        self._lanes = VECTOR_BYTES // ir.bytes_of(self._operand.dtype)
        self._width = (config.depth if self._along_k else span.size) // self._lanes
        self._start = 0 if name == "a" else config.rows * config.depth_bytes
        self._registers = T.alloc_buffer((2, span.fragments, ptx.OPERAND_REGISTERS), "uint32", scope="local")

    def fetch(self, step: Expr, part: int = 0, parts: int = 1) -> None:
        """Start one part of the copies for a step. Past the end of K they read nothing."""
        place, config, span = self._place, self._place.config, self.span
        slots = span.size * config.depth_bytes // VECTOR_BYTES // config.threads
        for slot in range(-(-slots * part // parts), -(-slots * (part + 1) // parts)):
            row, vector = ((slot * config.threads + place.thread) // self._width, place.thread % self._width)
            offset, k = (row, vector * self._lanes) if self._along_k else (vector * self._lanes, row)
            k = step * config.depth + k
            values = place.stack | coordinates(span.axes, span.first + offset) | coordinates(config.problem.k, k)
            indices = ir.substitute_cast(list(self._operand.indices), values)
            inside = [*span.holds(offset), k < config.problem.extents[3]]
            if self._operand.is_padded:
                inside += [
                    bound for i, n in zip(indices, self._operand.buffer.shape, strict=True) for bound in (i >= 0, i < n)
                ]
            source = ptx.address(self._operand.buffer, *indices)
            T.evaluate(ptx.copy(self._address(step, row, vector), source, ir.all_of(inside)))

    def load(self, step: Expr, k_slice: int) -> None:
        row, vector = ptx.row_of(self._place.thread % WARP, self._name, along_k=self._along_k)
        for i in range(self.span.fragments):
            first, k = self.span.start(i), k_slice * 2 * self._lanes
            down, across = (first, k) if self._along_k else (k, first)
            source = self._address(step, down + row, across // self._lanes + vector)
            T.evaluate(ptx.load(self.fragment(k_slice, i), source, along_k=self._along_k))

    def fragment(self, k_slice: int, index: Expr | int) -> Expr:
        return ptx.registers(self._registers, (k_slice % 2 * self.span.fragments + index) * ptx.OPERAND_REGISTERS)

    def _address(self, step: Expr, row: Expr, vector: Expr) -> Expr:
        """The address of a vector. A row's vectors are permuted, so that eight neighbouring rows cover every bank."""
        turn = row % _BANK_VECTORS // max(1, _BANK_VECTORS // self._width)
        offset = self._start + (row * self._width + (vector ^ turn)) * VECTOR_BYTES
        return ptx.address(self._place.shared, step % self._place.config.stages, offset)


def _sums(config: MmaConfig, a: _Side, b: _Side) -> Var:
    """The main loop.

    While a slice of K multiplies, the next slice's fragments load, and later tiles are being copied.
    """
    sum_type, slices = ptx.SUM_TYPES[config.problem.a.dtype], config.depth_bytes // FRAGMENT_K_BYTES
    rows, columns, ahead = a.span.fragments, b.span.fragments, config.stages - 1
    sums = T.alloc_buffer((rows, columns, ptx.SUMS), sum_type, scope="local")
    with T.unroll(rows) as i, T.unroll(columns) as j, T.unroll(ptx.SUMS) as each:
        T.buffer_store(sums, tirx.const(0, sum_type), [i, j, each])

    def fetch(step: Expr, part: int = 0, parts: int = 1) -> None:
        a.fetch(step, part, parts)
        b.fetch(step, part, parts)
        if part == parts - 1:
            T.evaluate(ptx.commit())

    def load(step: Expr, k_slice: int) -> None:
        if k_slice == 0:  # the barrier also says that no warp still reads the stage before
            T.evaluate(ptx.wait(ahead - 1))
        a.load(step, k_slice)
        b.load(step, k_slice)

    with T.unroll(ahead) as step:
        fetch(step)
    load(tirx.const(0, "int32"), 0)
    parts = slices - 1 if ahead > 1 else 1
    with T.serial(config.steps) as step:
        for k_slice in range(slices):
            load(step + (k_slice + 1) // slices, (k_slice + 1) % slices)
            if k_slice < parts:
                fetch(step + ahead, k_slice, parts)
            with T.unroll(rows) as i, T.unroll(columns) as j:
                total = ptx.registers(sums, (i * columns + j) * ptx.SUMS)
                T.evaluate(ptx.multiply(config.problem.a.dtype, total, a.fragment(k_slice, i), b.fragment(k_slice, j)))
    return sums


def _write(place: _Place, sums: Var, m: _Span, n: _Span) -> None:
    problem = place.config.problem
    lanes = next((width for width in (4, 2) if problem.c.has_vectors(n.axes[-1], width)), 1)
    with T.unroll(m.fragments) as i, T.unroll(n.fragments) as j:
        T.evaluate(ptx.widen(problem.a.dtype, ptx.registers(sums, (i * n.fragments + j) * ptx.SUMS)))
        with T.unroll(2) as four, T.unroll(4 // lanes) as vector:
            row, column = ptx.four_of(place.thread % WARP, four)
            row, column = m.start(i) + row, n.start(j) + column + vector * lanes

            def total(lane: Expr) -> Expr:
                within = vector * lanes + lane
                return tirx.BufferLoad(sums, [i, j, (four + within // 2 * 2) * 2 + within % 2])

            with ir.where(m.holds(row) + n.holds(column)):
                values = place.stack | coordinates(m.axes, m.first + row) | coordinates(n.axes, n.first + column)
                problem.store_vector(values, n.axes[-1], lanes, total)
