"""Small workloads of the kinds that people report against TVM's tuner, each with its right answer.

`cases.py:NAME` is a workload. `CASES[NAME]` has a NumPy reference over the inputs, widened to float64 or
int64, and the plugins that must each offer candidates on a GPU with tensor cores.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from tvm import te, topi

SIMT, WMMA, REDUCE = "simt_tiling", "tensorcore_wmma", "cross_thread_reduce"


class Case(NamedTuple):
    make: Callable
    reference: Callable
    families: tuple[str, ...]


CASES: dict[str, Case] = {}


def case(reference, *families):
    def register(make):
        CASES[make.__name__] = Case(make, reference, families)
        return make

    return register


def product(m, n, k, dtype, acc, *, dense=False, b_dtype=None):
    a = te.placeholder((m, k), dtype, name="A")
    b = te.placeholder((n, k) if dense else (k, n), b_dtype or dtype, name="B")
    r = te.reduce_axis((0, k), name="k")
    c = te.compute(
        (m, n), lambda i, j: te.sum(a[i, r].astype(acc) * (b[j, r] if dense else b[r, j]).astype(acc), axis=r), name="C"
    )
    return [a, b, c]


def convolve(x, w, stride, pad):  # NHWC by HWIO
    top, left = np.broadcast_to(pad, 2)
    x = np.pad(x, [(0, 0), (top, top), (left, left), (0, 0)])
    windows = sliding_window_view(x, w.shape[:2], axis=(1, 2))[:, ::stride, ::stride]
    return np.einsum("nhwcij,ijco->nhwo", windows, w)


def softmax(x, axis):
    e = np.exp(x - x.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


@case(lambda a, b: a @ b, WMMA, SIMT)
def half_to_float():
    """Inputs and sums of different types must not share shared memory."""
    return te.create_prim_func(product(256, 256, 256, "float16", "float32"))


@case(lambda a, b: a @ b, WMMA)
def bfloat():
    """TVM's own rule leaves bfloat16 off the tensor cores."""
    return te.create_prim_func(product(256, 256, 256, "bfloat16", "float32"))


@case(lambda a, b: a @ b.T, WMMA)
def int8_dense():
    """Inputs and sums of different types must not share shared memory."""
    return te.create_prim_func(product(256, 256, 256, "int8", "int32", dense=True))


@case(lambda a, b: a @ b.T, WMMA)
def ragged_half():
    """No extent is a multiple of 16."""
    return te.create_prim_func(product(100, 200, 72, "float16", "float32", dense=True))


@case(lambda a, b: a @ b, SIMT)
def prime_float():
    """Prime extents have no perfect tiling."""
    return te.create_prim_func(product(1031, 1033, 257, "float32", "float32"))


@case(lambda a, b: a @ b.T)
def unsigned_by_signed():
    """Over the full range of its inputs, a 16-bit partial sum would saturate."""
    return te.create_prim_func(product(32, 64, 64, "uint8", "int32", dense=True, b_dtype="int8"))


@case(lambda a, b: a @ b.T, REDUCE)
def long_gemv():
    """One row: a matrix instruction would mostly multiply padding."""
    return te.create_prim_func(product(1, 1024, 28672, "float16", "float32", dense=True))


@case(lambda a, b, bias: np.maximum(a @ b + bias, 0), WMMA)
def bias_relu():
    a, b, c = product(256, 256, 256, "float16", "float32")
    bias = te.placeholder((256,), "float32", name="bias")
    return te.create_prim_func([a, b, bias, topi.nn.relu(c + bias)])


@case(lambda a, b, d: a @ b @ d, SIMT)
def two_products():
    a, b, c = product(64, 96, 32, "float32", "float32")
    d = te.placeholder((96, 48), "float32", name="D")
    return te.create_prim_func([a, b, d, topi.matmul(c, d)])


@case(lambda a, b: a @ b.transpose(0, 2, 1), WMMA)
def broadcast_batch():
    """One weight for the whole batch."""
    a, b = te.placeholder((6, 64, 64), "float16", name="A"), te.placeholder((1, 64, 64), "float16", name="B")
    return te.create_prim_func([a, b, topi.nn.batch_matmul(a, b, out_dtype="float32")])


@case(lambda x, w: convolve(x.transpose(0, 2, 3, 1), w.transpose(2, 3, 1, 0), 1, 1).transpose(0, 3, 1, 2), WMMA)
def conv_nchw():
    """Its operands are contiguous across fused axes, which tempts vector indices that nvcc refuses."""
    x, w = (te.placeholder((1, 32, 16, 16), "float16", name="X"), te.placeholder((64, 32, 3, 3), "float16", name="W"))
    return te.create_prim_func([x, w, topi.nn.conv2d_nchw(x, w, 1, 1, 1, "float32")])


@case(lambda x, w: convolve(x, w, 2, 3), SIMT)
def conv_stem():
    x, w = (te.placeholder((1, 56, 56, 3), "float16", name="X"), te.placeholder((7, 7, 3, 64), "float16", name="W"))
    return te.create_prim_func([x, w, topi.nn.conv2d_nhwc(x, w, 2, 3, 1, "float32")])


@case(
    lambda x: np.stack(
        [np.stack([x[..., i : i + 4, j : j + 4].mean((2, 3)) for j in (0, 3, 6)], -1) for i in (0, 3, 6)], -2
    )
)
def adaptive_pool():
    """The reduction's extent depends on the output index."""
    x = te.placeholder((1, 8, 10, 10), "float32", name="X")
    return te.create_prim_func([x, topi.nn.adaptive_pool(x, (3, 3), "avg")])


@case(lambda x: softmax(x, 0), REDUCE)
def softmax_first_axis():
    x = te.placeholder((96, 3), "float32", name="X")
    return te.create_prim_func([x, topi.nn.softmax(x, 0)])


@case(lambda x: softmax(x, 1), REDUCE)
def softmax_vocabulary():
    x = te.placeholder((1, 50257), "float32", name="X")
    return te.create_prim_func([x, topi.nn.softmax(x)])


@case(lambda x, g, b: (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5) * g + b, REDUCE)
def layer_norm():
    x = te.placeholder((32, 768), "float32", name="X")
    g, b = te.placeholder((768,), "float32", name="G"), te.placeholder((768,), "float32", name="B")
    return te.create_prim_func([x, g, b, topi.nn.layer_norm(x, g, b, [1])])


@case(lambda x: x.argmax(1), REDUCE)
def argmax():
    x = te.placeholder((4, 1000), "float32", name="X")
    return te.create_prim_func([x, topi.argmax(x, 1)])


@case(lambda x, scale: x * scale)
def scalar_parameter():
    """A parameter that is not a buffer."""
    x, scale = te.placeholder((64, 64), "float32", name="X"), te.var("scale", "float32")
    return te.create_prim_func([x, scale, te.compute(x.shape, lambda i, j: x[i, j] * scale, name="Y")])


def symbolic_rows():
    """Not in CASES: without a size for `rows`, the answer is a message that names it."""
    return te.create_prim_func(product(te.var("rows", "int64"), 256, 128, "float32", "float32", dense=True))
