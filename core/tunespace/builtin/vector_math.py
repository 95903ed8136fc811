"""float32 functions as arithmetic, in vectorised loops. LLVM would call libm once for each lane.

Each is within 2 units in the last place, as libm's are, so this is not fast math. The coefficients are minimax fits.
"""

from collections.abc import Callable, Sequence
from math import log

import tvm
import tvm_ffi
from tvm import tirx
from tvm.ir import Call, Expr, Var

from tunespace.api import ir

_EXP = (0.499999934, 0.166665205, 0.0416683899, 0.00836873829, 0.00138145677)  # (e^r - 1 - r) / r^2
_TANH = (-0.333332819, 0.13331442, -0.0537397019, 0.0206390418, -0.00570493391)  # (tanh x - x) / x^3, in x^2
_ERF = (0.128379166, -0.376126258, 0.112835851, -0.0268538109, 0.00518832573, -0.000801017551, 7.85379805e-05)
_ERFC = (-1.12869433, -0.634969571, -0.106530801, 0.0240100148, -0.0037574521, 0.000350586107, -1.39618646e-05)

_LN2_HIGH = 0.693359375  # so few bits that its product with an exponent is exact
_ROUNDER = 1.5 * 2**23  # added to a float, it leaves the nearest integer in the low bits
_ROUNDER_BITS = 0x4B400000


def with_vector_math(mod: tvm.IRModule) -> tvm.IRModule:
    def expand(call: Call) -> Expr:
        function = _FUNCTIONS.get(getattr(call.op, "name", "").rpartition(".")[2])
        return _let(call.args[0], function) if function and ir.dtype_of(call) == "float32" else call

    def in_vectors(loop: tirx.For) -> tirx.For:
        return tvm_ffi.structural_map(loop, (Call, expand)) if loop.kind == tirx.ForKind.VECTORIZED else loop

    functions = {name: tvm_ffi.structural_map(func, (tirx.For, in_vectors)) for name, func in mod.functions_items()}
    return tvm.IRModule(functions, attrs=mod.attrs)


def _number(value: float) -> Expr:
    return tirx.const(value, "float32")


def _let(value: Expr, body: Callable[[Expr], Expr]) -> Expr:
    name = Var("x", ir.dtype_of(value))
    return tirx.Let(name, value, body(name))


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    first, *rest = coefficients
    return _polynomial(x, rest) * x + _number(first) if rest else _number(first)


def _at_most(x: Expr, limit: float) -> Expr:
    """Unlike TVM's `min`, it keeps a NaN."""
    return tirx.Select(x > _number(limit), _number(limit), x)


def _power_of_two(exponent: Expr) -> Expr:
    return tirx.reinterpret("float32", (exponent + 127) << 23)


def _reduced_exp(x: Expr, scale: Callable[[Expr, Expr], Expr]) -> Expr:
    """`scale(e^r, n)`, where x is n ln 2 + r."""

    def of_rounded(rounded: Expr) -> Expr:
        n = rounded - _number(_ROUNDER)
        r = _let(n * _number(-_LN2_HIGH) + x, lambda high: n * _number(_LN2_HIGH - log(2)) + high)
        near_one = _let(r, lambda r: _polynomial(r, _EXP) * (r * r) + r + _number(1))
        return scale(near_one, tirx.reinterpret("int32", rounded) - _ROUNDER_BITS)

    return _let(x * _number(1 / log(2)) + _number(_ROUNDER), of_rounded)


def _moderate_exp(x: Expr) -> Expr:
    return _let(x, lambda x: _reduced_exp(x, lambda value, n: value * _power_of_two(n)))


def _exp(x: Expr) -> Expr:
    def scale(value: Expr, n: Expr) -> Expr:  # in two steps, which reach both infinity and the subnormals
        return _let(n, lambda n: value * _power_of_two(n >> 1) * _power_of_two(n - (n >> 1)))

    # What underflows is not computed: arithmetic on subnormals is slow, and masks are full of such values.
    vanishes = x < _number(-104)
    inside = _let(tirx.Select(vanishes, _number(0), _at_most(x, 89)), lambda x: _reduced_exp(x, scale))
    return tirx.Select(vanishes, _number(0), inside)


def _with_sign_of(x: Expr, magnitude: Expr) -> Expr:
    sign = tirx.reinterpret("uint32", x) & tirx.const(1 << 31, "uint32")
    return tirx.reinterpret("float32", tirx.reinterpret("uint32", magnitude) | sign)


def _tanh(x: Expr) -> Expr:
    def positive(a: Expr) -> Expr:
        small = _let(a * a, lambda square: _polynomial(square, _TANH) * square * a + a)
        large = _number(1) - _number(2) / (_moderate_exp(a + a) + _number(1))
        return tirx.Select(a < _number(0.625), small, large)

    return _with_sign_of(x, _let(_at_most(tirx.abs(x), 10), positive))


def _erf(x: Expr) -> Expr:
    def positive(a: Expr) -> Expr:
        small = _let(a * a, lambda square: _polynomial(square, _ERF) * a + a)  # the fit is of (erf x - x) / x
        large = _number(1) - _moderate_exp(_polynomial(a, _ERFC) * a)  # and this of ln(erfc x) / x
        return tirx.Select(a < _number(1), small, large)

    return _with_sign_of(x, _let(_at_most(tirx.abs(x), 4), positive))


def _sigmoid(x: Expr) -> Expr:
    return _number(1) / (_number(1) + _let(-x, _exp))


_FUNCTIONS = {"exp": _exp, "tanh": _tanh, "erf": _erf, "sigmoid": _sigmoid}
