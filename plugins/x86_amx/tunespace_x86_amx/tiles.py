"""AMX's instructions, as statements for TVM's IR builder.

There are eight tile registers, each of 16 rows of 16 words. A word has 32 bits: one sum, two bfloat16 or four bytes.
One instruction computes `sums[i, j] += dot(left[i, w], right[w, j])` over the 16 words `w`. So a row of the left tile
runs along K, and a row of the right tile holds the same word of K for each of 16 columns.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import tvm.tirx.script.builder as T
from tvm import tirx
from tvm.ir import Expr, Var

ROWS = 16
"""The rows of a tile, and also the words in each row."""
WORD_BYTES = 4
ROW_BYTES = ROWS * WORD_BYTES
TILE_WORDS = ROWS * ROWS

SUMS, LEFT, RIGHT = ((0, 1), (2, 3)), (4, 5), (6, 7)
"""How the registers are shared out: two tiles of each operand give two by two tiles of sums."""

PRODUCTS = {
    ("bfloat16", "bfloat16"): "tdpbf16ps",
    ("int8", "int8"): "tdpbssd",
    ("int8", "uint8"): "tdpbsud",
    ("uint8", "int8"): "tdpbusd",
    ("uint8", "uint8"): "tdpbuud",
}
"""The instruction for each pair of types of the left and the right tile."""

# Palette 1, then the bytes in a row of each tile as 16-bit numbers, then the rows of each. The zeros are reserved.
_CONFIGURATION = bytes([1, *[0] * 15, *[ROW_BYTES, 0] * 8, *[0] * 16, *[ROWS] * 8, *[0] * 8])


@contextmanager
def configured() -> Iterator[None]:
    """Give this thread's tiles their shape for the statements inside. Other code may have left another one."""
    words = memoryview(_CONFIGURATION).cast("I")
    configuration = scratch(len(words))
    for index, word in enumerate(words):
        T.buffer_store(configuration, tirx.const(word, "uint32"), [index])
    _call("ldtilecfg", address(configuration, 0))
    yield
    _call("tilerelease")  # or else Linux would save 8 KiB of tiles whenever the thread is switched out


def scratch(words: int) -> Var:
    """Allocate words. All scratch has one type: TVM refuses a pointer into a buffer that reuses another type's."""
    return T.alloc_buffer((words,), "uint32")


def address(buffer: Var, offset: Expr | int) -> Expr:
    """A pointer into scratch.

    TVM shrinks such a buffer to the elements that it sees in use, and would take `address_of` for the use of just one.
    """
    return buffer.access_ptr("rw", offset=offset)


def zero(tile: int) -> None:
    _call("tilezero", _register(tile))


def load(tile: int, start: Expr, stride: int, *, streaming: bool = False) -> None:
    """Load rows that lie `stride` bytes apart. `streaming` rows are the first to leave the L1 cache again."""
    _call("tileloaddt164" if streaming else "tileloadd64", _register(tile), start, tirx.const(stride, "int64"))


def store(tile: int, start: Expr, stride: int) -> None:
    _call("tilestored64", _register(tile), start, tirx.const(stride, "int64"))


def multiply(instruction: str, sums: int, left: int, right: int) -> None:
    _call(instruction, *map(_register, (sums, left, right)))


def prefetch(start: Expr) -> None:
    """Bring one line into the L2 cache. The address need not be valid."""
    for_reading, into_l2, as_data = 0, 2, 1
    T.evaluate(tirx.call_llvm_intrin("void", "llvm.prefetch", start, for_reading, into_l2, as_data))


def _register(tile: int) -> Expr:
    return tirx.const(tile, "int8")


def _call(name: str, *arguments: Expr) -> None:
    T.evaluate(tirx.call_llvm_intrin("void", f"llvm.x86.{name}", *arguments))
