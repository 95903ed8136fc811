"""A work-around for products such as `float(i) / float(n - 1)`, which positional encodings and resizing have.

TVM works out the range of each value that it binds to a variable, such as a common subexpression. A float that comes
from an index has a range. If it is multiplied or divided by a float of unknown sign, that analysis raises an error.
It does not look into a call, so one operand is hidden in a pair of bit casts, which cost no instruction.
"""

from typing import Any

import tvm
import tvm_ffi
from tvm import tirx
from tvm.ir import Call, Expr, TensorLoad

from tunespace.rewriting import rewritten

# TVM computes bfloat16 in float32 where the hardware lacks it, and a bit cast to 16 bits would then be invalid.
_CAST_BETWEEN = {
    "bfloat16": ("float32", "uint32"),
    "float16": ("float16", "uint16"),
    "float32": ("float32", "uint32"),
    "float64": ("float64", "uint64"),
}


def with_index_products_hidden(mod: tvm.IRModule) -> tvm.IRModule:
    return rewritten(mod, ((tirx.Mul, tirx.Div), _hidden)) if _converts_an_index(mod) else mod


def _hidden(product: tirx.Mul | tirx.Div) -> Expr:
    dtype, operands = _dtype(product), (product.a, product.b)
    if dtype not in _CAST_BETWEEN or not all(map(_is_analysed, operands)) or not _converts_an_index(product):
        return product
    float_type, bits_type = _CAST_BETWEEN[dtype]
    bits = tirx.reinterpret(bits_type, product.b.astype(float_type))
    return type(product)(product.a, tirx.reinterpret(float_type, bits).astype(dtype))


def _is_analysed(operand: Expr) -> bool:
    """Whether TVM looks for the operand's range. It gives up at a call, and at a float that is read from memory."""
    is_opaque = _found(operand, Call) or any("float" in _dtype(load) for load in _found(operand, TensorLoad))
    return not (is_opaque or isinstance(operand, tirx.FloatImm))


def _converts_an_index(root: Expr | tvm.IRModule) -> bool:
    """Whether an integer that is not read from memory becomes a float anywhere under `root`."""
    casts = (cast for cast in _found(root, tirx.Cast) if _dtype(cast) in _CAST_BETWEEN and "int" in _dtype(cast.value))
    return any(not _found(cast, TensorLoad) for cast in casts)


def _found(root: Expr | tvm.IRModule, kind: type) -> list[Any]:
    nodes: list[Any] = []
    tvm_ffi.structural_walk(root, (kind, nodes.append))
    return nodes


def _dtype(value: Expr) -> str:
    return str(value.ty.dtype)
