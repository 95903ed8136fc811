"""The dense layer of a spec whose weights are quantised, as in `dense:16x14336x4096:f16:weights=i4:group=128`.

Its inputs are the activations, the codes (N rows of uint32 words, with the first code in the lowest bits), the scales
(N x groups) and, for an unsigned type, zero points of uint8 (N x groups), of which a 4-bit type reads the low half.
"""

from tvm import te, tirx

from tunespace.api import OperatorTypes
from tunespace.kit import ir

_BITS = {"i4": 4, "u4": 4, "i8": 8, "u8": 8}
_WORD_BITS = 32


def weight_inputs(weights: str) -> range:
    """The positions of the inputs that the weight is made from."""
    return range(1, 4 if weights.startswith("u") else 3)


def quantized_dense(
    types: OperatorTypes, m: int, n: int, k: int, weights: str, group: int
) -> tuple[list[te.Tensor], te.Tensor]:
    """A weight is `(code - zero point) * scale`, rounded to the activations' type. `i4` has the zero point 8."""
    if weights not in _BITS:
        raise ValueError(f'weights must be one of {", ".join(_BITS)}, not "{weights}"')
    if not ir.is_float(types.a) or ir.bytes_of(types.a) == 1:
        raise ValueError("quantised weights need activations that are floats of 16 bits or more, such as f16")
    bits = _BITS[weights]
    per_word, mask = _WORD_BITS // bits, (1 << bits) - 1
    if k % group or k % per_word:
        raise ValueError(f"K must be a multiple of the group, {group}, and of the {per_word} codes in a word")
    a, codes = te.placeholder((m, k), types.a, "A"), te.placeholder((n, k // per_word), "uint32", "codes")
    scales = te.placeholder((n, k // group), types.a, "scales")
    zeros = [te.placeholder((n, k // group), "uint8", "zeros")] if weights.startswith("u") else []
    wide = "float64" if types.a == "float64" else "float32"

    def weight(j: tirx.Var, i: tirx.Var) -> tirx.Expr:
        word = codes[j, i // per_word].asobject()
        code = ((word >> (i % per_word * bits).astype("uint32")) & mask).astype("int32")
        zero = zeros[0][j, i // group].astype("int32") & mask if zeros else 1 << (bits - 1)
        return ((code - zero).astype(wide) * scales[j, i // group].astype(wide)).astype(types.a)

    decoded, r = te.compute((n, k), weight, "weights"), te.reduce_axis((0, k), "k")

    def element(i: tirx.Var, j: tirx.Var) -> tirx.Expr:
        return te.sum(a[i, r].astype(types.accumulator) * decoded[j, r].astype(types.accumulator), axis=r)

    return [a, codes, scales, *zeros], te.compute((m, n), element, "C")
