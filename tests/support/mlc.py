"""Products as MLC-LLM writes them. The commands can read this file as a script."""

import numpy as np
import tvm
from tvm import te, tirx


def mlc_product(rows, n, k):
    """A product in the form of MLC-LLM's `q4f16_1`. `rows` may be a variable."""
    words, scales = te.placeholder((n, k // 8), "uint32", "words"), te.placeholder((n, k // 32), "float16", "scales")
    x, r = te.placeholder((1, rows, k), "float16", "x"), te.reduce_axis((0, k), "k")

    def code(i, j):
        shifted = tirx.shift_right(words[i, j // 8].asobject(), (j % 8 * 4).astype("uint32"))
        return tirx.bitwise_and(shifted, tirx.const(15, "uint32")).astype("float16")

    codes = te.compute((n, k), code, "compute")
    weight = te.compute(
        (n, k), lambda i, j: (codes[i, j] - tirx.const(7, "float16")) * scales[i, j // 32], "dequantize"
    )
    y = te.compute((1, rows, n), lambda b, i, j: te.sum(x[b, i, r] * weight[j, r], axis=r), "NT_matmul")
    return te.create_prim_func([words, scales, x, y])


def mlc_weight(words, scales):
    codes = (words[..., None] >> np.arange(0, 32, 4, dtype="uint32") & 15).astype("float16").reshape(*scales.shape, 32)
    return ((codes - 7) * scales[..., None]).reshape(len(words), -1).astype("float64")


def module():
    return tvm.IRModule({f"matmul{n}": mlc_product(tvm.ir.Var("rows", "int64"), n, 128) for n in (48, 64)})
