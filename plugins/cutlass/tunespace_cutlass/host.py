"""The TIR function around CUTLASS's kernel: copies into its layouts before it, and what it cannot finish after."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import gcd, prod

import tvm.tirx.script.builder as T
from tvm import tirx
from tvm.ir import Expr, Var
from tvm.script.ir_builder import IRBuilder

from tunespace.api import Target, ir
from tunespace_cutlass.choice import Choice
from tunespace_cutlass.gemm import leading_dimension
from tunespace_cutlass.problem import Tensor

_THREADS = 256
_MOST_LANES = 4


def host_function(choice: Choice, parameters: list[Var], kernel: str) -> tirx.PrimFunc:
    problem = choice.problem
    with IRBuilder() as builder:
        with T.prim_func(s_tir=True):
            a, b = (_staged(x, choice) for x in (problem.a, problem.b))
            out = problem.out.buffer
            if choice.is_finished_apart:
                out = T.alloc_buffer((choice.split_k * prod(problem.out.shape),), problem.sum_type)
            source = out if choice.epilogue.source is None else choice.epilogue.source.buffer
            numbers = [
                tirx.const(x, "int64") for x in (_gemm_sizes if problem.window is None else _window_sizes)(choice)
            ]
            status = tirx.call_extern("int32", kernel, a.data, b.data, source.data, out.data, *numbers)
            with T.If(tirx.NE(status, 0)), T.Then():
                T.evaluate(tirx.tvm_throw_last_error())
            if choice.is_finished_apart:
                _finish(choice, out)
        return ir.main_function(parameters, builder.get().body)


def _gemm_sizes(choice: Choice) -> list[int]:
    """M, N, K and the batch; the leading dimension and batch stride of A, B, the source and the output; the swizzle."""
    problem, (batch, m, n, k), slices = choice.problem, choice.problem.extents, choice.split_k
    layouts = []
    for operand in (problem.a, problem.b):  # the slices of K are a batch of shorter products
        batch_stride, _, k_stride = operand.strides or ()
        layouts += [leading_dimension(operand), k // slices * k_stride if slices > 1 else batch_stride]
    result = (
        [n, m * n] if choice.is_finished_apart else [leading_dimension(problem.out), (problem.out.strides or ())[0]]
    )
    source = choice.epilogue.source
    if source is not None:
        layouts += [0 if choice.epilogue.is_row else (source.strides or ())[1], (source.strides or ())[0]]
    return [m, n, k // slices, batch * slices, *layouts, *(result if source is None else ()), *result, choice.swizzle]


def _window_sizes(choice: Choice) -> list[int]:
    window = choice.window
    sizes = [*window.sizes, *window.padding, *window.stride, *window.dilation]
    return [*sizes, *choice.image_strides, choice.split_k, choice.epilogue.is_row]


@contextmanager
def _each(count: int, target: Target) -> Iterator[Expr]:
    """A thread for each element. The same on a CPU lets the tests check this function's values without a GPU."""
    if not target.is_gpu:
        with T.serial(count) as position:
            yield position
        return
    with (
        T.thread_binding(-(-count // _THREADS), thread="blockIdx.x") as block,
        T.thread_binding(_THREADS, thread="threadIdx.x") as thread,
    ):
        position = block * _THREADS + thread
        with T.If(position < count), T.Then():
            yield position


def _staged(operand: Tensor, choice: Choice) -> Var:
    if (shape := choice.staged_shape(operand)) is None:
        return operand.buffer
    copy = T.alloc_buffer((prod(shape),), operand.dtype)
    lanes = gcd(shape[-1], _MOST_LANES)
    with _each(prod(shape) // lanes, choice.target) as position:
        vector = T.alloc_buffer((lanes,), operand.dtype, scope="local")
        with T.unroll(lanes) as lane:
            *outer, column, channel = _indices(position * lanes + lane, shape)
            column -= choice.margin(operand)
            axes = operand.axes_at([*outer, column, channel])
            value = tirx.BufferLoad(operand.buffer, ir.substitute(list(operand.indices), axes))
            inside = ir.all_of([column >= 0, column < operand.shape[2], channel < operand.shape[3]])
            T.buffer_store(vector, tirx.Select(inside, value, tirx.const(0, operand.dtype)), [lane])
        with T.vectorized(lanes) as lane:
            T.buffer_store(copy, tirx.BufferLoad(vector, [lane]), [position * lanes + lane])
    return copy


def _indices(position: Expr, shape: Sequence[int]) -> list[Expr]:
    return [position // prod(shape[i + 1 :]) % extent for i, extent in enumerate(shape)]


def _finish(choice: Choice, sums: Var) -> None:
    problem, count = choice.problem, prod(choice.problem.out.shape)
    with _each(count, choice.target) as position:
        total = T.alloc_buffer((1,), problem.sum_type, scope="local")
        T.buffer_store(total, tirx.BufferLoad(sums, [position]), [0])
        with T.serial(1, choice.split_k) as piece:
            T.buffer_store(total, tirx.BufferLoad(total, [0]) + tirx.BufferLoad(sums, [piece * count + position]), [0])
        values = problem.out.axes_at(_indices(position, problem.out.shape))
        values[problem.fused.total] = tirx.BufferLoad(total, [0]).astype(ir.dtype_of(problem.fused.total))
        value, *indices = ir.substitute([problem.fused.epilogue, *problem.out.indices], values)
        T.buffer_store(problem.out.buffer, value, indices)
