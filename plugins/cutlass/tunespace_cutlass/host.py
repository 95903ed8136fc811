"""The TIR function around CUTLASS's kernel: copies into its layouts before it, and what it cannot finish after."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple
from math import gcd, prod

import tvm.tirx.script.builder as T
from tvm import tirx
from tvm.ir import Expr, Var
from tvm.script.ir_builder import IRBuilder

from tunespace.api import Target
from tunespace.kit import ir, unravel
from tunespace_cutlass.config import CutlassConfig
from tunespace_cutlass.problem import Tensor
from tunespace_cutlass.product import leading_dimension

_THREADS = 256
_MOST_LANES = 4


def host_function(config: CutlassConfig, kernel: str) -> tirx.PrimFunc:
    operation = config.operation
    with IRBuilder() as builder:
        with T.prim_func(s_tir=True):
            a, b = (_staged(operand, config) for operand in (operation.a, operation.b))
            out = operation.out.view.buffer
            if config.is_finished_apart:
                out = T.alloc_buffer((config.split_k * prod(operation.out.shape),), operation.sum_type)
            source = out if config.epilogue.source is None else config.epilogue.source.view.buffer
            sizes = _gemm_sizes(config) if operation.conv is None else _conv_sizes(config)
            numbers = [tirx.const(size, "int64") for size in sizes]
            status = tirx.call_extern("int32", kernel, a.data, b.data, source.data, out.data, *numbers)
            with T.If(tirx.NE(status, 0)), T.Then():
                T.evaluate(tirx.tvm_throw_last_error())
            if config.is_finished_apart:
                _finish(config, out)
        return ir.main_function(operation.gemm.parameters, builder.get().body)


def _gemm_sizes(config: CutlassConfig) -> list[int]:
    """M, N, K and the batch; the leading dimension and batch stride of A, B, the source and the output; the swizzle."""
    operation, (batch, m, n, k), slices = config.operation, config.operation.extents, config.split_k
    layouts = []
    for operand in (operation.a, operation.b):  # the slices of K are a batch of shorter products
        batch_stride, _, k_stride = operand.strides
        layouts += [leading_dimension(operand), k // slices * k_stride if slices > 1 else batch_stride]
    result = [n, m * n] if config.is_finished_apart else [leading_dimension(operation.out), operation.out.strides[0]]
    source = config.epilogue.source
    if source is not None:
        layouts += [0 if config.epilogue.is_row else source.strides[1], source.strides[0]]
    return [m, n, k // slices, batch * slices, *layouts, *(result if source is None else ()), *result, config.swizzle]


def _conv_sizes(config: CutlassConfig) -> list[int]:
    """The arguments that `convolution_arguments.cuh.j2` declares after the tensors."""
    *sizes, padding, stride, dilation = astuple(config.conv)
    return [*sizes, *padding, *stride, *dilation, *config.image_strides, config.split_k, config.epilogue.is_row]


@contextmanager
def _each(count: int, target: Target) -> Iterator[Expr]:
    """Loop over `count` elements with a thread for each. On a CPU it is a plain loop, so that tests need no GPU."""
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


def _staged(operand: Tensor, config: CutlassConfig) -> Var:
    """The buffer that CUTLASS reads for an operand: its own tensor, or a compact copy padded with zeros."""
    if (shape := config.staged_shape(operand)) is None:
        return operand.view.buffer
    copy = T.alloc_buffer((prod(shape),), operand.dtype)
    lanes = gcd(shape[-1], _MOST_LANES)
    with _each(prod(shape) // lanes, config.target) as position:
        vector = T.alloc_buffer((lanes,), operand.dtype, scope="local")
        with T.unroll(lanes) as lane:
            *outer, column, channel = unravel(position * lanes + lane, shape, wrap=True)
            column -= config.margin(operand)
            axes = operand.axes_at([*outer, column, channel])
            value = ir.substitute_cast([operand.view.element], axes)[0]
            inside = ir.all_of([column >= 0, column < operand.shape[2], channel < operand.shape[3]])
            T.buffer_store(vector, tirx.Select(inside, value, tirx.const(0, operand.dtype)), [lane])
        with T.vectorized(lanes) as lane:
            T.buffer_store(copy, tirx.BufferLoad(vector, [lane]), [position * lanes + lane])
    return copy


def _finish(config: CutlassConfig, sums: Var) -> None:
    """Add up the slices of the raw sums, apply the epilogue, and store the results."""
    operation, count = config.operation, prod(config.operation.out.shape)
    with _each(count, config.target) as position:
        total = T.alloc_buffer((1,), operation.sum_type, scope="local")
        T.buffer_store(total, tirx.BufferLoad(sums, [position]), [0])
        with T.serial(1, config.split_k) as piece:
            T.buffer_store(total, tirx.BufferLoad(total, [0]) + tirx.BufferLoad(sums, [piece * count + position]), [0])
        at = operation.out.axes_at(unravel(position, operation.out.shape, wrap=True))
        operation.gemm.store(at, tirx.BufferLoad(total, [0]))
