"""Exact products of 8-bit integers on x86. Each 32-bit lane holds a word: a few consecutive values of K.

With VNNI a word is four bytes. Without it a word is two values widened to 16 bits, for `vpmaddwd`.
"""

from dataclasses import dataclass

from tvm import tirx
from tvm.ir import Expr

from tunespace.api import Declined, Target
from tunespace.kit import ir

SIGN_BITS = 0x80808080
"""Those of a word's four bytes."""

# By the width of the target's vectors, the best first: the feature, the values in a word, and LLVM's intrinsic.
_INSTRUCTIONS = {
    512: (("avx512vnni", 4, "avx512.vpdpbusd.512"), ("avx512bw", 2, "avx512.pmaddw.d.512")),
    256: (("avxvnni", 4, "avx512.vpdpbusd.256"), ("avx2", 2, "avx2.pmadd.wd")),
}


@dataclass(frozen=True)
class Words:
    """How the bytes of A and B are put into words, and multiplied."""

    size: int
    """The values in a word."""
    a_type: str
    b_type: str
    intrinsic: str = ""
    """What `multiply_add` calls. A kernel that multiplies the words in its own way leaves it out."""

    @property
    def flips_a(self) -> bool:
        """VNNI needs one signed operand and one unsigned. Where both are alike, the sign bits of A are flipped.

        That moves each value of A by 128, which adds `excess` to the sums.
        """
        return "vpdpbusd" in self.intrinsic and self.a_type == self.b_type

    @property
    def part_bits(self) -> int:
        return 32 // self.size

    @property
    def part_type(self) -> str:
        """The type that a value has inside a word. A byte is kept as its bits, whether it is signed or not."""
        return "uint8" if self.size == 4 else "int16"

    def parts(self, values: Expr, *, of_a: bool = False) -> Expr:
        """The bits that stand in a word for a value, or for each of a vector of values."""
        lanes = values.ty.dtype.lanes
        bits = values.astype(f"{self.part_type}x{lanes}" if lanes > 1 else self.part_type)
        return bits ^ tirx.const(0x80, self.part_type) if of_a and self.flips_a else bits

    def multiply_add(self, a: Expr, b: Expr, sums: Expr) -> Expr:
        """Add the products of two vectors of words to a vector of sums."""
        dtype, name = ir.dtype_of(sums), f"llvm.x86.{self.intrinsic}"
        a, b = (tirx.reinterpret(f"int{self.part_bits}x{sums.ty.dtype.lanes * self.size}", words) for words in (a, b))
        if self.size == 2:
            return tirx.call_llvm_pure_intrin(dtype, name, a, b) + sums
        unsigned, signed = (b, a) if self.b_type == "uint8" else (a, b)
        return tirx.call_llvm_pure_intrin(dtype, name, sums, unsigned, signed)

    def excess(self, b: Expr, sums: Expr) -> Expr:
        """Add to `sums` what flipping A adds to a product with the words `b`: their product with flipped zeros."""
        return self.multiply_add(tirx.Broadcast(word(SIGN_BITS), sums.ty.dtype.lanes), b, sums)


def word(bits: int) -> Expr:
    """The int32 that has these 32 bits."""
    return tirx.const(bits - (bits >> 31 << 32), "int32")


def words_for(target: Target, a_type: str, b_type: str, *, vnni: bool = True) -> Words | Declined:
    """The target's best instruction for these types. Without `vnni`, it is the one with two values in a word."""
    is_x86 = target.attributes.get("mtriple", "").startswith("x86")
    for feature, size, intrinsic in _INSTRUCTIONS.get(target.vector_bits, ()) if is_x86 else ():
        if target.has_feature(feature) and (vnni or size == 2):
            return Words(size, a_type, b_type, intrinsic)
    return Declined("its 8-bit products need an x86 CPU with AVX2")
