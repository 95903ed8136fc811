"""Vectors of float32 in TVM's IR builder: loads, stores, and moves between lanes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeAlias

import tvm.tirx.script.builder as T
from tvm import tirx
from tvm.ir import Expr, Var

from tunespace.kit import ir

Index: TypeAlias = Expr | int


def scratch(size: int, dtype: str = "float32") -> Var:
    return T.alloc_buffer((size,), dtype)


class Register:
    """A value that can be assigned to, and that LLVM keeps in a register.

    It is a small buffer in the global scope, the only kind that TVM puts on a CPU's stack. TVM takes a local buffer
    from its run-time allocator, and LLVM cannot always see that such memory is private.
    """

    def __init__(self, initial: Expr) -> None:
        self._buffer = scratch(1, ir.dtype_of(initial))
        self.set(initial)

    @property
    def value(self) -> Expr:
        return element(self._buffer, 0)

    def set(self, value: Expr) -> None:
        T.buffer_store(self._buffer, value, [0])


def registers(count: int, lanes: int, initial: float) -> list[Register]:
    return [Register(repeated(initial, lanes)) for _ in range(count)]


def multiply_add(a: Expr, b: Expr, c: Expr) -> Expr:
    """`a * b + c` as one instruction, where the target has it. TVM would compute a product that occurs twice apart."""
    return tirx.call_llvm_pure_intrin(ir.dtype_of(a), "llvm.fmuladd", a, b, c)


def repeated(value: Expr | float, lanes: int) -> Expr:
    return tirx.Broadcast(tirx.const(value, "float32") if isinstance(value, int | float) else value, lanes)


def element(buffer: Var, index: Index) -> Expr:
    return tirx.BufferLoad(buffer, [index])


def load(buffer: Var, start: Index, lanes: int) -> Expr:
    return tirx.BufferLoad(buffer, [tirx.Ramp(start, 1, lanes)])


def store(buffer: Var, start: Index, vector: Expr, lanes: int) -> None:
    T.buffer_store(buffer, vector, [tirx.Ramp(start, 1, lanes)])


def fill(buffer: Var, vectors: int, lanes: int, value: float) -> None:
    with T.serial(vectors) as vector:
        store(buffer, vector * lanes, repeated(value, lanes), lanes)


def pieces(size: Index, piece: int) -> Index:
    """How many pieces cover a size, which is not negative."""
    return -(-size // piece) if isinstance(size, int) else tirx.truncdiv(size + (piece - 1), piece)


def in_pieces(size: int, piece: int, write: Callable[[Index, int], None]) -> None:
    """Call `write(start, length)` in a loop over the whole pieces of `size`, and once more for what is left."""
    if size >= piece:
        with T.serial(size // piece) as index:
            write(index * piece, piece)
    if size % piece:
        write(size - size % piece, size % piece)


@contextmanager
def lanes_from(start: Index, length: int) -> Iterator[Expr]:
    """A loop over `length` indices that TVM turns into vectors, whatever expression it holds."""
    with (T.vectorized if length > 1 else T.serial)(length) as lane:
        yield start + lane


def across_lanes(vector: Expr, lanes: int, combine: Callable[[Expr, Expr], Expr]) -> Expr:
    """Combine all the lanes of a vector. Every lane of the answer holds the result."""
    for distance in _distances(lanes):
        vector = T.Bind(vector)
        vector = combine(vector, tirx.Shuffle([vector], [lane ^ distance for lane in range(lanes)]))
    return T.Bind(vector)


def sums_of(vectors: list[Expr]) -> Expr:
    """One vector whose lane `i` is the sum of all the lanes of `vectors[i]`."""
    lanes = len(vectors)
    for distance in _distances(lanes):
        pairs = (_exchanged(a, b, distance, lanes) for a, b in zip(vectors[::2], vectors[1::2], strict=True))
        vectors = [T.Bind(a + b) for a, b in pairs]
    return vectors[0]


def transpose(source: Var, target: Var, shape: tuple[Index, Index], strides: tuple[int, int], lanes: int) -> None:
    """Copy `source[i, j]` to `target[j, i]`. `strides` are the lengths of their rows.

    Whole squares of `lanes` by `lanes` are copied, so both buffers need room for `shape` rounded up.
    """
    with T.serial(pieces(shape[0], lanes)) as down, T.serial(pieces(shape[1], lanes)) as across:
        rows = [T.Bind(load(source, (down * lanes + i) * strides[0] + across * lanes, lanes)) for i in range(lanes)]
        for distance in _distances(lanes):
            for i in (i for i in range(lanes) if not i & distance):
                rows[i], rows[i + distance] = _exchanged(rows[i], rows[i + distance], distance, lanes)
        for j, column in enumerate(rows):
            store(target, (across * lanes + j) * strides[1] + down * lanes, column, lanes)


def _distances(lanes: int) -> list[int]:
    return [1 << bit for bit in range(lanes.bit_length() - 1)]


def _exchanged(a: Expr, b: Expr, distance: int, lanes: int) -> tuple[Expr, Expr]:
    """Cut two vectors into runs of `distance` lanes, and swap the odd runs of `a` with the even runs of `b`."""
    evens = [lanes + lane - distance if lane & distance else lane for lane in range(lanes)]
    return T.Bind(tirx.Shuffle([a, b], evens)), T.Bind(tirx.Shuffle([a, b], [pick + distance for pick in evens]))
