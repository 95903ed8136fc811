"""TIR that the kernels for contiguous and for strided rows both use."""

import tvm.tirx.script.builder as T
from tvm import te, tirx
from tvm.ir import Expr, Var

from tunespace.kit import ir
from tunespace_cross_thread_reduce.registers.problem import Reduction


def accumulator(reduction: Reduction, lanes: int = 1) -> Var:
    registers = T.alloc_buffer((lanes,), ir.dtype_of(reduction.result), scope="local")
    for lane in range(lanes):
        T.buffer_store(registers, reduction.start, [lane])
    return registers


def share(reduction: Reduction, own: Var, thread: Var) -> Expr:
    """Reduce `own` over the threads of an axis, so that each has the result. Along x, CUDA does it by warp shuffles."""
    dtype = ir.dtype_of(reduction.result)
    shared, (a, b) = T.alloc_buffer((1,), dtype, scope="local"), (Var(name, dtype) for name in "ab")
    with T.attr(te.CommReducer([a], [b], [reduction.fold(a, b)], [reduction.start]), "reduce_scope", 0):
        mine, result = (tirx.BufferLoad(buffer, [0]) for buffer in (own, shared))
        T.evaluate(tirx.tvm_thread_allreduce(tirx.const(1, "uint32"), mine, tirx.const(True), result, thread))
    return T.Bind(tirx.BufferLoad(shared, [0]))
