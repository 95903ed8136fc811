"""Steps in TVM's IR builder that the kernel rules share: memory, threads and loops over vectors."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from math import prod
from typing import TypeAlias

import tvm
import tvm.tirx.script.builder as T
from tvm import tirx
from tvm.ir import Expr, Var

from tunespace.api import Lowered, Preparation
from tunespace.kit import Linear, RunTimeSize, TaskQueues, ir, largest

Index: TypeAlias = Expr | int

LINE_BYTES = 64
_SHARES_PER_CORE = 32  # enough for the threads to end together, and few enough that claiming them costs nothing


def lowered(parameters: Sequence[Var], body: tirx.Stmt, preparations: Sequence[Preparation] = ()) -> Lowered:
    """A kernel for TVM's pipeline for TIRx. The other would merge buffers, and ignore what `on_stack` asks for."""
    for preparation in preparations:
        parameters = preparation.among(parameters)
    main = ir.main_function(parameters, body).without_attr("s_tir")
    return Lowered(tvm.IRModule({"main": main}), pipeline="tirx", preparations=tuple(preparations))


def flat(buffer: Var) -> Var:
    return T.decl_buffer((ir.expression_of(prod(ir.shape_of(buffer))),), ir.dtype_of(buffer), data=buffer.data)


def overhangs_of(indices: Sequence[Linear], shape: Sequence[int]) -> tuple[tuple[int, int], ...]:
    """How far some indices may reach before and after each dimension of a tensor."""
    reaches = ((-index.bounds[0], index.bounds[1] + 1 - size) for index, size in zip(indices, shape, strict=True))
    return tuple((max(0, largest(before)), max(0, largest(after))) for before, after in reaches)


def on_stack(size: int, dtype: str) -> Var:
    """A small buffer, which LLVM keeps in registers if its indices are constants. It needs `lowered`."""
    return T.alloc_buffer((size,), dtype, scope="local", annotations={"disable_lower_builtin": True})


def load_vector(buffer: Var, start: Index, lanes: int) -> Expr:
    return tirx.BufferLoad(buffer, [tirx.Ramp(start, 1, lanes) if lanes > 1 else start])


def prefetch(buffer: Var, offset: Expr) -> None:
    """Ask for a line to be brought into the L2 cache. An offset past the buffer's end does no harm."""
    for_reading, into_l2, as_data = 0, 2, 1
    address = tirx.address_of(tirx.BufferLoad(buffer, [offset]))
    T.evaluate(tirx.call_llvm_intrin("void", "llvm.prefetch", address, for_reading, into_l2, as_data))


@contextmanager
def thread_share(tasks: int, cores: int) -> Iterator[tuple[Index, Index]]:
    """A parallel loop over runs of consecutive tasks. It gives the first task of a run, and how many it has.

    Buffers that are allocated in it serve all the tasks of a run.
    """
    if (shares := min(largest(tasks), _SHARES_PER_CORE * cores)) == 1 or cores == 1:
        yield 0, tasks
        return
    (whole, rest), queues = divmod(tasks, shares), TaskQueues(shares, cores)
    with queues.threads() as thread, queues.tasks_of(thread) as share:
        extra, with_own = (tirx.truncdiv(number * rest, shares) for number in (share, share + 1))
        yield share * whole + extra, with_own - extra + whole


def in_steps(size: int, step: int, write: Callable[[Index, int], None]) -> None:
    """Call `write(start, length)` in a loop over the whole steps of `size`, and once more for what is left.

    What is left of a run-time size comes in several calls, whose lengths are powers of two.
    """
    if largest(size) >= step:
        with T.serial(size // step) as index:
            write(index * step, step)
    if isinstance(left := size % step, RunTimeSize):
        for length in (1 << bit for bit in reversed(range(min(step - 1, largest(size)).bit_length()))):
            with ir.where([tirx.EQ(ir.expression_of(left) // length % 2, 1)]):
                write(T.Bind(size - ir.expression_of(left) % (2 * length)), length)
    elif left:
        write(ir.expression_of(size - left), left)


@contextmanager
def overlapping_steps(size: int, step: int) -> Iterator[Expr]:
    """A loop over the starts of the steps that cover `size`. The last moves back to end at the edge."""
    with T.serial(-(-size // step)) as index:
        yield T.Bind(tirx.min(index * step, size - step)) if size % step else index * step


def transposed(vectors: list[Expr], run: int = 1) -> list[Expr]:
    """The columns of a square whose rows are `vectors`. Each round interleaves its upper half with its lower half.

    Each element of the square is `run` neighbouring lanes.
    """
    side, half = len(vectors), len(vectors) // 2
    elements = [[start + place // 2 + place % 2 * side for place in range(side)] for start in (0, half)]
    zips = [[element * run + lane for element in picks for lane in range(run)] for picks in elements]
    for _ in range(side.bit_length() - 1):
        vectors = [T.Bind(tirx.Shuffle([vectors[i], vectors[half + i]], picks)) for i in range(half) for picks in zips]
    return vectors


def repeated(value: Expr, lanes: int) -> Expr:
    """A vector that is a scalar, or a shorter vector, over and over."""
    if (length := value.ty.dtype.lanes) == 1:
        return tirx.Broadcast(value, lanes)
    return value if length == lanes else tirx.Shuffle([T.Bind(value)] * (lanes // length), list(range(lanes)))


def sum_of_lanes(vector: Expr) -> Expr:
    """Add up a vector by halves. LLVM's own sum of floats goes through the lanes one after another."""
    while (half := vector.ty.dtype.lanes // 2) > 0:
        whole = T.Bind(vector)
        vector = tirx.Shuffle([whole], list(range(half))) + tirx.Shuffle([whole], list(range(half, 2 * half)))
    return vector
