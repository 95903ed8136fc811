"""Functions that stock TVM builds, though they are no plain map or reduction. Each comes with its NumPy twin."""

import numpy as np
from tvm.script import tirx as T


@T.prim_func(s_tir=True)
def accumulate(A: T.Buffer((24, 40), "float32"), B: T.Buffer((40, 56), "float32"), C: T.Buffer((24, 56), "float32")):
    for a, b, c in T.grid(24, 56, 40):
        with T.sblock("C"):
            i, j, k = T.axis.remap("SSR", [a, b, c])
            C[i, j] = C[i, j] + A[i, k] * B[k, j]


@T.prim_func(s_tir=True)
def accumulate_rows(A: T.Buffer((24, 400), "float32"), C: T.Buffer((24,), "float32")):
    for a, b in T.grid(24, 400):
        with T.sblock("C"):
            i, k = T.axis.remap("SR", [a, b])
            C[i] = A[i, k] + C[i]


@T.prim_func(s_tir=True)
def running_maximum(A: T.Buffer((24, 400), "float32"), C: T.Buffer((24,), "float32")):
    for a, b in T.grid(24, 400):
        with T.sblock("C"):
            i, k = T.axis.remap("SR", [a, b])
            C[i] = T.max(C[i], A[i, k])


@T.prim_func(s_tir=True)
def scan(A: T.Buffer((6, 300), "float32"), C: T.Buffer((6, 300), "float32")):
    for a, b in T.grid(6, 300):
        with T.sblock("C"):
            i, j = T.axis.remap("SS", [a, b])
            C[i, j] = A[i, j] + T.if_then_else(j > 0, C[i, j - 1], T.float32(0))


@T.prim_func(s_tir=True)
def histogram(A: T.Buffer((1000,), "int32"), C: T.Buffer((16,), "int32")):
    for a in range(16):
        with T.sblock("clear"):
            i = T.axis.spatial(16, a)
            C[i] = 0
    for a in range(1000):
        with T.sblock("count"):
            i = T.axis.spatial(1000, a)
            C[A[i] % 16] = C[A[i] % 16] + 1


@T.prim_func(s_tir=True)
def predicated(A: T.Buffer((1000,), "float32"), C: T.Buffer((1000,), "float32")):
    for a, b in T.grid(8, 128):
        with T.sblock("C"):
            i = T.axis.spatial(1000, a * 128 + b)
            T.where(a * 128 + b < 1000)
            C[i] = A[i] * T.float32(2)


@T.prim_func(s_tir=True)
def triangle(A: T.Buffer((40, 40), "float32"), C: T.Buffer((40, 40), "float32")):
    for a, b in T.grid(40, 40):
        with T.sblock("C"):
            i, j = T.axis.remap("SS", [a, b])
            T.where(b <= a)
            C[i, j] = A[i, j] + T.float32(1)


@T.prim_func(s_tir=True)
def triangular_sum(A: T.Buffer((40, 40), "float32"), C: T.Buffer((40,), "float32")):
    for a, b in T.grid(40, 40):
        with T.sblock("C"):
            i, k = T.axis.remap("SR", [a, b])
            T.where(b <= a)
            with T.init():
                C[i] = T.float32(0)
            C[i] = C[i] + A[i, k]


@T.prim_func(s_tir=True)
def triangular_product(
    A: T.Buffer((32, 32), "float32"), B: T.Buffer((32, 32), "float32"), C: T.Buffer((32, 32), "float32")
):
    for a, b, c in T.grid(32, 32, 32):
        with T.sblock("C"):
            i, j, k = T.axis.remap("SSR", [a, b, c])
            T.where(c <= a)
            with T.init():
                C[i, j] = T.float32(0)
            C[i, j] = C[i, j] + A[i, k] * B[k, j]


IRREGULAR = {
    "accumulate": (accumulate, lambda a, b, c: c + a @ b),
    "accumulate_rows": (accumulate_rows, lambda a, c: c + a.sum(1)),
    "running_maximum": (running_maximum, lambda a, c: np.maximum(c, a.max(1))),
    "scan": (scan, lambda a, c: a.cumsum(1)),
    "histogram": (histogram, lambda a, c: np.bincount(a % 16, minlength=16)),
    "predicated": (predicated, lambda a, c: 2 * a),
    "triangle": (triangle, lambda a, c: np.where(np.tri(40), a + 1, c)),
    "triangular_product": (triangular_product, lambda a, b, c: np.tril(a) @ b),
    "triangular_sum": (triangular_sum, lambda a, c: np.tril(a).sum(1)),
}
"""Each reference also takes the output's earlier values."""


def assert_runs_right(workload, reference, run):
    rng = np.random.default_rng(0)
    arguments = [(4 * rng.standard_normal(tensor.shape)).astype(tensor.dtype) for tensor in workload.parameters]
    want = reference(*arguments)
    run(arguments)
    np.testing.assert_allclose(arguments[-1], want, rtol=1e-4, atol=1e-3)
