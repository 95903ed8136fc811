"""Functions whose normal form or fingerprint differs from the one that release 0.1 gave them, with NumPy twins."""

import numpy as np
from tvm import te, tirx


def _dead_term():
    a, b, k = te.placeholder((16, 32), name="a"), te.placeholder((32, 32), name="b"), te.reduce_axis((0, 32))
    c = te.compute((16, 32), lambda i, j: te.sum(a[i, j // 32 * 32 + k] * b[k, j], k), "c")
    return te.create_prim_func([a, b, c]), lambda a, b: a @ b


def _wide_index():
    table = te.placeholder((tirx.const(70001, "int64"),), name="table")
    picked = te.compute(table.shape, lambda i: table[i * i % 70001], "picked")
    return te.create_prim_func([table, picked]), lambda table: table[np.arange(70001) ** 2 % 70001]


def _annotated():
    a = te.placeholder((16, 32), name="a")
    doubled = te.compute(a.shape, lambda i, j: a[i, j] * 2, "doubled", attrs={"schedule_rule": "None"})
    return te.create_prim_func([a, doubled]), lambda a: a * 2


FORMER_FORMS = {"dead_term": _dead_term, "wide_index": _wide_index, "annotated": _annotated}
