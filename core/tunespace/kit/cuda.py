"""TIR expressions as CUDA C++, for kernel rules that put a function's own arithmetic into their source.

Floats narrower than 32 bits are carried as `float`, and rounded after each operation that the function
does in their type. Names never come from the function: callers give every variable its own.
"""

import math
from collections.abc import Callable, Mapping

from tvm import tirx
from tvm.ir import Call, Expr, TensorLoad, Var

from tunespace.kit import ir

STORAGE = {
    "bool": "bool",
    "float64": "double",
    "float32": "float",
    "float16": "__half",
    "bfloat16": "__nv_bfloat16",
    "float8_e4m3fn": "__nv_fp8_e4m3",
    "float8_e5m2": "__nv_fp8_e5m2",
    **{f"{sign}int{bits}": f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)},
}
HEADERS = {"float16": "cuda_fp16.h", "bfloat16": "cuda_bf16.h"}
HEADERS |= dict.fromkeys(("float8_e4m3fn", "float8_e5m2"), "cuda_fp8.h")

HELPERS = """\
template <class T> __device__ __forceinline__ T floor_div(T a, T b) {
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}
template <class T> __device__ __forceinline__ T floor_mod(T a, T b) { return a - floor_div(a, b) * b; }
template <class T> __device__ __forceinline__ T lesser(T a, T b) { return min(a, b); }
template <class T> __device__ __forceinline__ T greater(T a, T b) { return max(a, b); }

// The reciprocal is exact to one unit in the last place, without the slow path that a division carries.
__device__ __forceinline__ float sigmoid(float x) {
  float reciprocal;
  asm("rcp.approx.f32 %0, %1;" : "=f"(reciprocal) : "f"(1.0f + expf(-x)));
  return reciprocal;
}
__device__ __forceinline__ double sigmoid(double x) { return 1.0 / (1.0 + exp(-x)); }
"""
"""Device functions for the operations of TIR that C++ lacks. Put this text before any translated expression."""

_INFIX = {"Add": "+", "Sub": "-", "Mul": "*", "Div": "/", "Mod": "%", "And": "&&", "Or": "||"}
_INFIX |= {"EQ": "==", "NE": "!=", "LT": "<", "LE": "<=", "GT": ">", "GE": ">="}
_INFIX |= {"LShift": "<<", "RShift": ">>", "BitwiseAnd": "&", "BitwiseOr": "|", "BitwiseXor": "^"}
_PREFIX = {"Not": "!", "BitwiseNot": "~"}
_HELPERS = {"FloorDiv": "floor_div", "FloorMod": "floor_mod", "Min": "lesser", "Max": "greater"}
_SAME_IN_CUDA = """acos acosh asin asinh atan atan2 atanh ceil copysign cos cosh erf exp exp10 exp2 fabs floor fmod
    hypot isinf isfinite isnan log log10 log1p log2 nearbyint pow rsqrt sigmoid sin sinh sqrt tan tanh trunc"""
_FUNCTIONS = {**{name: name for name in _SAME_IN_CUDA.split()}, "round": "nearbyint"}  # TVM rounds ties to even


class Unsupported(Exception):
    """The expression holds something that has no translation."""


def storage_type(dtype: str) -> str:
    if dtype not in STORAGE:
        raise Unsupported(f"the type {dtype}")
    return STORAGE[dtype]


def value_type(dtype: str) -> str:
    return "float" if dtype in HEADERS else storage_type(dtype)


def expression(value: Expr, names: Mapping[Var, str], load: Callable[[TensorLoad], str]) -> str:
    """Translate `value` to CUDA C++.

    `names` has the variables' names, and `load` gives the text of a tensor's element.
    """

    def text(node: Expr) -> str:
        kind, dtype = type(node).__name__, ir.dtype_of(node)
        if isinstance(node, Var):
            return names[node]
        if isinstance(node, tirx.IntImm | tirx.FloatImm):
            return _literal(node.value, dtype)
        if isinstance(node, TensorLoad):
            return f"{value_type(dtype)}({load(node)})"
        if isinstance(node, tirx.Cast):
            return _rounded(f"{value_type(dtype)}({text(node.value)})", dtype)
        if isinstance(node, tirx.Select) or ir.is_branch(node):
            parts = node.args if isinstance(node, Call) else (node.condition, node.true_value, node.false_value)
            return "({} ? {} : {})".format(*map(text, parts))
        if kind in _INFIX:
            return _rounded(f"({text(node.a)} {_INFIX[kind]} {text(node.b)})", dtype)
        if kind in _PREFIX:
            return _rounded(f"{_PREFIX[kind]}({text(node.a)})", dtype)
        if kind in _HELPERS and (kind in ("Min", "Max") or not ir.is_float(dtype)):
            return f"{_HELPERS[kind]}<{value_type(dtype)}>({text(node.a)}, {text(node.b)})"
        name = getattr(node.op, "name", "").rpartition(".")[2] if isinstance(node, Call) else ""
        if name in _FUNCTIONS:
            return _rounded(f"{_FUNCTIONS[name]}({', '.join(map(text, node.args))})", dtype)
        raise Unsupported(name or kind)

    return text(value)


def _rounded(text: str, dtype: str) -> str:
    if dtype in HEADERS:
        return f"float({STORAGE[dtype]}({text}))"
    return f"{STORAGE[dtype]}({text})" if dtype != "bool" and ir.bytes_of(dtype) < 4 else text  # C++ promotes to int


def _literal(value: float, dtype: str) -> str:
    if not ir.is_float(dtype):
        return str(value) if dtype == "int32" and value >= 0 else f"{storage_type(dtype)}({value}ll)"
    if not math.isfinite(value):
        return f"{value_type(dtype)}({'NAN' if math.isnan(value) else 'INFINITY' if value > 0 else '-INFINITY'})"
    return _rounded(f"{value_type(dtype)}({value!r})", dtype)
