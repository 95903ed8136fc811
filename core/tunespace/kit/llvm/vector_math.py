"""float32 functions as arithmetic, in vectorised loops. LLVM would call libm for each lane, or TVM give up on vectors.

Each is within 2 units in the last place, as libm's are, so this is not fast math. Most coefficients are minimax fits.
"""

from collections.abc import Callable, Sequence
from math import factorial, inf, ldexp, log, nan, pi

import tvm
import tvm_ffi
from tvm import tirx
from tvm.ir import Call, Expr, TensorLoad, Var

from tunespace.kit import ir
from tunespace.rewriting import rewritten

_EXP = (0.499999934, 0.166665205, 0.0416683899, 0.00836873829, 0.00138145677)  # (e^r - 1 - r) / r^2
_TANH = (-0.333332819, 0.13331442, -0.0537397019, 0.0206390418, -0.00570493391)  # (tanh x - x) / x^3, in x^2
_ERF = (0.128379166, -0.376126258, 0.112835851, -0.0268538109, 0.00518832573, -0.000801017551, 7.85379805e-05)
"""The coefficients of (erf x - x) / x, as a polynomial in x squared."""
_ERFC = (-1.12848004, -0.635831458, -0.105116163, 0.022798476, -0.0031869503, 0.000210643603)  # ln(erfc x) / x
_ATANH = (2 / 3, 2 / 5, 2 / 7, 2 / 9)  # (2 atanh s - 2 s) / s^3, in s^2; so short a range needs no fit
_SINE = tuple((-1) ** n / factorial(2 * n + 1) for n in range(1, 5))  # (sin r - r) / r^3, in r^2
_COSINE = tuple((-1) ** n / factorial(2 * n) for n in range(1, 6))  # (cos r - 1) / r^2, in r^2

_TWO_OVER_PI = 0xA2F9836E4E441529FC2757D1F534DDC0DB6295993C439041FE5163ABDEBBC561  # its first 256 bits
_PIECE_BITS, _PIECES = 29, 5  # a piece times a float32 is exact in float64, and five cover the largest float32
_ROOT_OF_HALF_BITS, _INFINITY_BITS = 0x3F3504F3, 0x7F800000
_LN2_HIGH = 0.693359375  # so few bits that its product with an exponent is exact
_ROUNDER = 1.5 * 2**23  # added to a float, it leaves the nearest integer in the low bits
_ROUNDER_BITS = 0x4B400000

Keep = Callable[[Expr], Expr]
"""A function that has a value computed once, and returns the variable that holds it."""


def with_vector_math(mod: tvm.IRModule) -> tvm.IRModule:
    def in_vectors(loop: tirx.For) -> tirx.Stmt:
        if loop.kind != tirx.ForKind.VECTORIZED or ir.constant(loop.extent) is None or ir.constant(loop.min) != 0:
            return loop
        written = {store.buffer for store in ir.find_all(loop, tirx.BufferStore)}
        changed = tvm_ffi.structural_map(loop, (tirx.BufferStore, lambda store: _expanded(store, loop)))
        buffers = [store.buffer for store in ir.find_all(changed, tirx.BufferStore) if store.buffer not in written]
        return tirx.SeqStmt([*map(tirx.AllocBuffer, buffers), changed]) if buffers else changed

    # Of nested vectorised loops, TVM vectorises the outermost, so that one is visited first.
    return rewritten(mod, (tirx.For, in_vectors), order="pre")


def _expanded(store: tirx.BufferStore, loop: tirx.For) -> tirx.Stmt:
    """Replace the functions in a store by arithmetic. The caller allocates any buffer that this adds.

    Intermediate values are bound before the store, because TVM's vectoriser fails on a `Let` that a pass has repeated.
    """
    steps: list[tirx.Stmt] = []
    results: dict[tvm_ffi.StructuralKey, Expr] = {}

    def keep(value: Expr) -> Expr:
        value = tvm_ffi.structural_map([value], (tirx.Cast, _widened_by_its_bits))[0]
        steps.append(tirx.Bind(name := Var("x", ir.dtype_of(value)), value))
        return name

    def through_memory(value: Expr) -> Expr:
        """TVM's analyses copy a binding into each of its uses, which takes exponential time for nested functions.

        They do not look through a buffer, and LLVM keeps one this small in registers.
        """
        lanes = tirx.decl_buffer([int(loop.extent)], "float32", "lanes", scope="local", layout=None)
        steps.append(tirx.BufferStore(lanes, keep(value), [loop.loop_var]))
        return tirx.BufferLoad(lanes, [loop.loop_var])

    def expand(call: Call) -> Expr:
        if (function := _function_of(call)) is None:
            return call
        if (key := tvm_ffi.StructuralKey(call)) not in results:  # type: ignore[call-arg]
            is_nested = not {step.var for step in steps if isinstance(step, tirx.Bind)}.isdisjoint(ir.variables([call]))
            results[key] = function(keep(through_memory(call.args[0]) if is_nested else call.args[0]), keep)
        return results[key]

    guarded = [list(call.args[1:]) for call in ir.find_all(store.value, Call) if ir.is_branch(call)]
    if any(map(_function_of, ir.find_all(guarded, Call))) or ir.find_all(store.value, tirx.Let):
        return store  # its argument may be valid only where it stands
    value = tvm_ffi.structural_map([store.value], (Call, expand))[0]
    if any(map(_computes_in_a_narrow_type, steps)):
        return store  # TVM does not legalise such a type inside a binding, and would convert its bits as an integer
    return tirx.SeqStmt([*steps, tirx.BufferStore(store.buffer, value, store.indices)]) if steps else store


def _widened_by_its_bits(cast: tirx.Cast) -> Expr:
    """Spell out the conversion of a loaded bfloat16, which is the upper half of a float32."""
    if not isinstance(cast.value, TensorLoad) or (ir.dtype_of(cast.value), ir.dtype_of(cast)) != (
        "bfloat16",
        "float32",
    ):
        return cast
    bits = tirx.reinterpret("uint16", cast.value).astype("uint32")
    return tirx.reinterpret("float32", bits << tirx.const(16, "uint32"))


def _computes_in_a_narrow_type(step: tirx.Stmt) -> bool:
    """Whether a step has a bfloat16 or an fp8 anywhere but in a load whose bits it reads."""
    calls = ir.find_all([step.value], Call)
    as_bits = [call.args[0] for call in calls if getattr(call.op, "name", "").endswith("reinterpret")]
    scalars = (node for node in ir.find_all([step.value], Expr) if isinstance(node.ty, tvm.ir.PrimType))
    narrow = (node for node in scalars if ir.dtype_of(node).startswith(("bfloat", "float8")))
    return not all(isinstance(node, TensorLoad) and any(map(node.same_as, as_bits)) for node in narrow)


def _function_of(call: Call) -> Callable[[Expr, Keep], Expr] | None:
    function = _FUNCTIONS.get(getattr(call.op, "name", "").rpartition(".")[2])
    return function if function and ir.dtype_of(call.args[0]) == "float32" else None


def _number(value: float) -> Expr:
    return tirx.const(value, "float32")


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    first, *rest = coefficients
    return _polynomial(x, rest) * x + _number(first) if rest else _number(first)


def _at_most(x: Expr, limit: float) -> Expr:
    """The smaller of a value and a limit. Unlike TVM's `min`, it keeps a NaN."""
    return tirx.Select(x > _number(limit), _number(limit), x)


def _power_of_two(exponent: Expr) -> Expr:
    return tirx.reinterpret("float32", (exponent + 127) << 23)


def _reduced_exp(x: Expr, keep: Keep) -> tuple[Expr, Expr]:
    """Write x as n ln 2 + r, and return e to the r, and n."""
    whole = keep(tirx.reinterpret("int32", x * _number(1 / log(2)) + _number(_ROUNDER)) - _ROUNDER_BITS)
    n = keep(whole.astype("float32"))  # not by subtracting the rounder again, which TVM would simplify away
    r = keep(n * _number(_LN2_HIGH - log(2)) + keep(n * _number(-_LN2_HIGH) + x))
    return _polynomial(r, _EXP) * (r * r) + r + _number(1), whole


def _moderate_exp(x: Expr, keep: Keep) -> Expr:
    value, n = _reduced_exp(keep(x), keep)
    return value * _power_of_two(n)


def _exp(x: Expr, keep: Keep) -> Expr:
    # What underflows is not computed: arithmetic on subnormals is slow, and masks are full of such values.
    vanishes = x < _number(-104)
    value, n = _reduced_exp(keep(tirx.Select(vanishes, _number(0), _at_most(x, 89))), keep)
    scaled = value * _power_of_two(n >> 1) * _power_of_two(n - (n >> 1))  # two steps reach infinity and the subnormals
    return tirx.Select(vanishes, _number(0), scaled)


def _with_sign_of(x: Expr, magnitude: Expr) -> Expr:
    sign = tirx.reinterpret("uint32", x) & tirx.const(1 << 31, "uint32")
    return tirx.reinterpret("float32", tirx.reinterpret("uint32", magnitude) | sign)


def _tanh(x: Expr, keep: Keep) -> Expr:
    a = keep(_at_most(tirx.abs(x), 10))
    square = keep(a * a)
    small, large = _polynomial(square, _TANH) * square * a + a, 1 - 2 / (_moderate_exp(a + a, keep) + 1)
    return _with_sign_of(x, tirx.Select(a < _number(0.625), small, large))


def _erf(x: Expr, keep: Keep) -> Expr:
    a = keep(_at_most(tirx.abs(x), 4))
    small, large = _polynomial(keep(a * a), _ERF) * a + a, 1 - _moderate_exp(_polynomial(a, _ERFC) * a, keep)
    return _with_sign_of(x, tirx.Select(a < _number(1), small, large))


def _sigmoid(x: Expr, keep: Keep) -> Expr:
    return 1 / (1 + _exp(keep(-x), keep))


def _log(x: Expr, keep: Keep) -> Expr:
    """Write x as 2^n (1 + f), with 1 + f within a factor of the root of 2 from 1. Then ln(1 + f) is 2 atanh s."""
    is_subnormal = x < _number(2.0**-126)
    bits = keep(tirx.reinterpret("int32", tirx.Select(is_subnormal, x * _number(2.0**23), x)))
    exponent = keep((bits - _ROOT_OF_HALF_BITS) >> 23)
    n = keep(exponent.astype("float32") + tirx.Select(is_subnormal, _number(-23), _number(0)))
    f = keep(tirx.reinterpret("float32", bits - (exponent << 23)) - _number(1))
    s = keep(f / (f + _number(2)))
    square = keep(s * s)
    small = keep(s * keep(_polynomial(square, _ATANH) * square - f) + n * _number(log(2) - _LN2_HIGH))
    special = tirx.Select(x < _number(0), _number(nan), tirx.Select(tirx.EQ(x, _number(0)), _number(-inf), x))
    is_ordinary = tirx.And(x > _number(0), x < _number(inf))
    return tirx.Select(is_ordinary, n * _number(_LN2_HIGH) + keep(small + f), special)


def _log1p(x: Expr, keep: Keep) -> Expr:
    """The logarithm of the rounded 1 + x, plus what the rounding took from it."""
    bits = keep(tirx.reinterpret("int32", x + _number(1)))  # or TVM would simplify (x + 1) - 1 to x
    rounded = keep(tirx.reinterpret("float32", bits))
    plain, kept = keep(_log(rounded, keep)), keep(rounded - _number(1))
    is_ordinary = tirx.And(rounded > _number(0), rounded < _number(inf))
    return _with_sign_of(x, tirx.abs(tirx.Select(is_ordinary, plain + (x - kept) / rounded, plain)))


def _quarter_turns(x: Expr, keep: Keep) -> tuple[Expr, Expr]:
    """Write |x| as n pi / 2 + r, and return r, and an integer whose last two bits are those of n.

    Whole turns are dropped from the product with each piece of 2 / pi, so nothing is lost however large x is.
    """
    wide, turns = keep(tirx.abs(x).astype("float64")), []

    def exactly(value: float) -> Expr:
        return tirx.const(value, "float64")

    for end in range(_PIECE_BITS, (_PIECES + 1) * _PIECE_BITS, _PIECE_BITS):
        product = keep(wide * exactly(ldexp((_TWO_OVER_PI >> 256 - end) % 2**_PIECE_BITS, -end)))
        turns.append(keep(tirx.floor(product * exactly(0.25)) * exactly(-4) + product))
    turns.append(keep(wide * exactly(ldexp(_TWO_OVER_PI % 2 ** (256 - _PIECES * _PIECE_BITS), -256))))
    n = keep(tirx.floor(sum(turns[1:], turns[0]) + exactly(0.5)))
    r = keep((sum(turns, n * exactly(-1)) * exactly(pi / 2)).astype("float32"))
    return r, keep(tirx.reinterpret("int32", n.astype("float32") + _number(_ROUNDER)))


def _sine_after(r: Expr, quarter_turns: Expr, keep: Keep) -> Expr:
    square = keep(r * r)
    sine, cosine = _polynomial(square, _SINE) * square * r + r, _polynomial(square, _COSINE) * square + _number(1)
    return _negated_by_bit(tirx.Select(tirx.EQ(quarter_turns & 1, 0), sine, cosine), quarter_turns << 30)


def _negated_by_bit(value: Expr, bits: Expr) -> Expr:
    """Negate a value if the top one of 32 bits is set."""
    sign = tirx.reinterpret("uint32", bits) & tirx.const(1 << 31, "uint32")
    return tirx.reinterpret("float32", tirx.reinterpret("uint32", value) ^ sign)


def _sin(x: Expr, keep: Keep) -> Expr:
    return _negated_by_bit(_sine_after(*_quarter_turns(x, keep), keep), x)


def _cos(x: Expr, keep: Keep) -> Expr:
    r, quarter_turns = _quarter_turns(x, keep)
    return _sine_after(r, quarter_turns + 1, keep)


def _nearbyint(x: Expr, keep: Keep) -> Expr:
    a = keep(tirx.abs(x))
    whole = tirx.reinterpret("int32", a + _number(2.0**23)) - 0x4B000000  # the bits of 2^23
    return _with_sign_of(x, tirx.Select(a < _number(2.0**23), whole.astype("float32"), a))


_FUNCTIONS: dict[str, Callable[[Expr, Keep], Expr]] = {
    "exp": _exp,
    "tanh": _tanh,
    "erf": _erf,
    "sigmoid": _sigmoid,
    "log": _log,
    "log1p": _log1p,
    "sin": _sin,
    "cos": _cos,
    "nearbyint": _nearbyint,
    "rsqrt": lambda x, _: 1 / tirx.sqrt(x),
    "isnan": lambda x, _: tirx.reinterpret("int32", tirx.abs(x)) > _INFINITY_BITS,
}
