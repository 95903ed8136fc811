"""What all of the plugin's kernels require of a product."""

from dataclasses import dataclass
from functools import cached_property
from math import prod

from tvm import tirx
from tvm.ir import Expr, Var

from tunespace.api import Declined, Preparation
from tunespace.kit import QuantizedGemm, find_quantized_gemm, ir, is_constant, largest
from tunespace_quantized.decoding import Decoding, decoding_of

HALVES = ("float16", "bfloat16")
PIECE_BYTES = 16
"""What one thread copies at once."""

STRIP = 16
"""The columns whose dealt codes lie together."""
UNIT = 32
"""How much of the depth four lanes decode with the same terms."""

_MOST_PLAIN_ROWS = 8  # with more, the rules for ordinary products are as fast
_SMALL_BYTES = 1 << 16


@dataclass(frozen=True, eq=False)
class Problem:
    gemm: QuantizedGemm
    dtype: str
    """The type that both factors are multiplied in."""
    small_constants: tuple[Var, ...]
    """The constants that the activations and the epilogue read, such as a norm's gains."""

    @cached_property
    def decoding(self) -> Decoding:
        return decoding_of(self.gemm.weight, self.dtype)

    @property
    def is_dealt(self) -> bool:
        """Whether the codes are repacked so that each of four lanes has those that a matrix instruction wants of it.

        Of each eight codes of a step, that is two. A step of 16 columns is then one run of memory, and the next step
        follows it. The layout depends on nothing but the weight, so one copy serves every kernel of a model.
        """
        gemm = self.gemm
        fills_steps = gemm.depth.extent % (4 * self.piece_codes) == 0 and gemm.group_size % UNIT == 0
        return gemm.weight.packing is not None and self.dtype in HALVES and fills_steps

    @cached_property
    def preparations(self) -> tuple[Preparation, ...]:
        weight = self.gemm.weight
        if self.is_dealt:
            _, columns, depth = self.gemm.extents
            shape = ceil_div(columns, STRIP), STRIP * depth * weight.bits // 32
            return (self.gemm.repacked(shape, self._dealt_code),)
        return () if weight.is_in_order or weight.packing is None else (weight.packing,)

    def _dealt_code(self, strip: Var, word: Var, place: int) -> tuple[Expr, Expr]:
        pairs = self.piece_codes // 8  # in a word; a pair has its codes in the same bits of the word's two halves
        step, lane, pair = word // (16 * STRIP), word // 4 % 4, word % 4 * pairs + place % pairs
        column = tirx.min(strip * STRIP + word // 16 % STRIP, self.gemm.column.extent - 1)
        return column, step * (4 * self.piece_codes) + pair * 8 + lane * 2 + place // pairs

    @property
    def granule(self) -> int:
        """A tile's columns start at a multiple of this."""
        return STRIP if self.is_dealt else 2

    @property
    def parameters(self) -> list[Var]:
        """The parameters of the kernel's `main`."""
        return self.preparations[0].among(self.gemm.parameters) if self.preparations else list(self.gemm.parameters)

    @property
    def codes(self) -> Var:
        """The parameter that holds the codes in order."""
        return self.preparations[0].buffer if self.preparations else self.gemm.weight.tensor

    @property
    def piece_codes(self) -> int:
        return 8 * PIECE_BYTES // self.gemm.weight.bits

    @property
    def term_bytes(self) -> int:
        """The size of one group's terms as a C++ struct, or more."""
        sizes = [ir.bytes_of(ir.dtype_of(term)) for term in self.decoding.terms]
        return len(sizes) * max(sizes, default=0)

    @property
    def activation_stride(self) -> int | None:
        """The elements from one row of activations to the next, if they can be copied in aligned vectors."""
        gemm, layout = self.gemm, self.gemm.activation_layout
        if layout is None or ir.dtype_of(gemm.activation) != self.dtype or layout.offset or layout[gemm.depth] != 1:
            return None
        stride = layout[gemm.row] if gemm.row.extent != 1 else gemm.depth.extent
        return stride if stride > 0 and stride * ir.bytes_of(self.dtype) % PIECE_BYTES == 0 else None


def find_problem(func: tirx.PrimFunc, *, prologues: bool, plain_weights: bool) -> Problem | Declined:
    if isinstance(gemm := find_quantized_gemm(func, prologues=prologues, plain_weights=plain_weights), Declined):
        return gemm
    weight, dtypes = gemm.weight, {ir.dtype_of(gemm.activation), ir.dtype_of(gemm.weight.value)}
    if not dtypes <= {*HALVES, "float32"} or ir.dtype_of(gemm.total) == "float64":
        return Declined("its factors are not float16, bfloat16 or float32, or it sums in float64")
    if weight.is_plain and (len(dtypes) > 1 or weight.bits != 16 or largest(gemm.row.extent) > _MOST_PLAIN_ROWS):
        return Declined(f"its weights are not quantised, nor 16-bit floats with at most {_MOST_PLAIN_ROWS} rows")
    if weight.is_plain and largest(gemm.column.extent) < STRIP:
        return Declined(f"it has fewer than {STRIP} columns, which the rules for reductions spread better over a card")
    if not weight.is_in_order and weight.packing is None:
        return Declined(f"the codes in {weight.tensor.name} are not in order along K, and are no constant to repack")
    read = dict.fromkeys(load.source for load in ir.loads([gemm.activation, gemm.epilogue]))
    fixed = (each for each in read if is_constant(func, each))
    constants = tuple(x for x in fixed if prod(ir.shape_of(x)) * ir.bytes_of(ir.dtype_of(x)) <= _SMALL_BYTES)
    problem = Problem(gemm, dtypes.pop() if len(dtypes) == 1 else "float32", constants)
    if gemm.group_size % problem.piece_codes:
        return Declined(f"its groups, or K, have {gemm.group_size} codes, and not a multiple of {problem.piece_codes}")
    return problem


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
