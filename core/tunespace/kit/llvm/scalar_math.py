"""Float operations that TVM's LLVM code lacks, or computes less exactly than the C library."""

import tvm
from tvm import tirx
from tvm.ir import Call, Expr

from tunespace.kit import ir
from tunespace.rewriting import rewritten

_FROM_LIBM = ("tanh", "atanh", "fmod")  # TVM's formulas for the first two cancel near zero, and it has no third


def with_exact_scalars(mod: tvm.IRModule) -> tvm.IRModule:
    return rewritten(mod, [(Call, _from_libm), (tirx.Cast, _rounded_to_bfloat16)])


def _from_libm(call: Call) -> Expr:
    name = getattr(call.op, "name", "").rpartition(".")[2]
    if name not in _FROM_LIBM or (dtype := ir.dtype_of(call)) not in ("float32", "float64"):
        return call
    return tirx.call_pure_extern(dtype, name + "f" * (dtype == "float32"), *call.args)


def _rounded_to_bfloat16(cast: tirx.Cast) -> Expr:
    """Round a float32 that becomes a bfloat16 and is then widened again. TVM would skip both steps."""
    inner = cast.value
    if not isinstance(inner, tirx.Cast) or [ir.dtype_of(x) for x in (cast, inner, inner.value)] != _THERE_AND_BACK:
        return cast
    bits = tirx.reinterpret("uint32", inner.value)
    nearest = (bits + ((bits >> 16) & tirx.const(1, "uint32")) + tirx.const(0x7FFF, "uint32")) >> 16 << 16
    return tirx.reinterpret("float32", nearest)


_THERE_AND_BACK = ["float32", "bfloat16", "float32"]
