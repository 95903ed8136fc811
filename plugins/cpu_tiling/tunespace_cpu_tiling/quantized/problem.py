"""A quantised product as the kernels see it: where its codes and its terms lie, and in which order it is decoded."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from math import gcd, prod

import numpy as np
from tvm import tirx
from tvm.ir import Expr, TensorLoad, Var

from tunespace import kit
from tunespace.api import Declined, Preparation, Target
from tunespace.kit import Axis, Operand, QuantizedGemm, ir
from tunespace_cpu_tiling.building import flat
from tunespace_cpu_tiling.nests.flattening import check_buffers, flattened
from tunespace_cpu_tiling.registers import lanes_of

WORD_BITS = 32

_SMALLEST_CHUNK = 16


@dataclass(frozen=True)
class Chunk:
    """A run of codes along K that lies in one group, and is decoded at once. It has at most one vector of words.

    Codes of 8 or 16 bits are decoded in order. Those of 4 are not, since a shift takes one code from each word. The
    activations are copied into that order instead, which is far less work than putting the weights in theirs.
    """

    size: int
    bits: int
    lanes: int

    @property
    def vectors(self) -> int:
        """How many vectors of floats it gives."""
        return self.size // self.lanes

    @property
    def words(self) -> int:
        return self.size * self.bits // WORD_BITS

    @property
    def order(self) -> list[int]:
        """The place along K of each weight, in the order in which they are decoded.

        If the chunk has fewer words than a vector has lanes, the words repeat, and each repeat gives later codes.
        """
        if self.bits != 4:
            return list(range(self.size))
        first = [8 * (lane % self.words) + lane // self.words * self.vectors for lane in range(self.lanes)]
        return [place + vector for vector in range(self.vectors) for place in first]


@dataclass(frozen=True, eq=False)
class CodedProblem:
    gemm: QuantizedGemm
    chunk: Chunk
    codes: Var
    """The tensor that the kernel reads the codes from: the function's own, or a prepared one."""
    terms: Mapping[Var, Expr]
    """How the kernel reads each term of the weight, from the column and the group."""
    preparations: tuple[Preparation, ...]

    @property
    def lanes(self) -> int:
        return self.chunk.lanes

    @property
    def chunks(self) -> int:
        """How many chunks a column has."""
        return self.gemm.depth.extent // self.chunk.size

    def declared(self) -> "CodedProblem":
        """In TVM's IR builder: the problem over flat views of its tensors, with 32-bit indices, as vectors need it."""
        gemm, weight, parameters = self.gemm, self.gemm.weight, list(self.gemm.parameters)
        for preparation in self.preparations:
            parameters = preparation.among(parameters)
        views = {parameter: flat(parameter) for parameter in parameters if ir.is_buffer(parameter)}
        rows = Axis(gemm.row.var, kit.largest(gemm.row.extent))
        axes = (
            rows,
            gemm.column,
            gemm.depth,
            weight.group,
            *([] if weight.is_plain else [Axis(weight.code, 2**weight.bits)]),
        )
        flat_form = partial(flattened, axes=axes, flat=views)
        output = flat_form(tirx.BufferLoad(gemm.output.buffer, list(gemm.output.indices)))
        gemm = replace(
            gemm,
            activation=flat_form(gemm.activation),
            row_sums=tuple(replace(each, term=flat_form(each.term)) for each in gemm.row_sums),
            weight=replace(weight, value=flat_form(weight.value)),
            epilogue=flat_form(gemm.epilogue),
            output=Operand(output.source, tuple(output.indices)),
        )
        terms = {variable: flat_form(term) for variable, term in self.terms.items()}
        return replace(self, gemm=gemm, codes=views[self.codes], terms=terms)


def find_coded(func: tirx.PrimFunc, target: Target) -> CodedProblem | Declined:
    """Describe `func`, or say why the kernels cannot compute it. Nothing here depends on the knobs or the rows."""
    if isinstance(gemm := kit.find_quantized_gemm(func, prologues=True, plain_weights=True), Declined):
        return gemm
    if isinstance(fits := check_buffers(filter(ir.is_buffer, gemm.parameters)), Declined):
        return fits
    weight, lanes = gemm.weight, lanes_of("float32", target)
    if ir.dtype_of(gemm.total) == "float64":
        return Declined("sums in float64; needs float32 or a narrower float")
    if weight.is_plain and (weight.bits != 16 or ir.dtype_of(gemm.activation) != "float32"):
        return Declined("its weights are neither quantised, nor 16-bit floats that it widens to float32")
    chunk = Chunk(gcd(gemm.group_size, lanes * WORD_BITS // weight.bits), weight.bits, lanes)
    if gemm.group_size % _SMALLEST_CHUNK or chunk.size < lanes:
        return Declined(f"its groups have {gemm.group_size} weights; needs a multiple of {max(_SMALLEST_CHUNK, lanes)}")
    if weight.is_in_order and 8 * ir.bytes_of(ir.dtype_of(weight.tensor)) <= WORD_BITS:
        codes, preparations = weight.tensor, []
    elif weight.packing is not None:
        codes, preparations = weight.packing.buffer, [weight.packing]
    else:
        return Declined(f"the codes in {weight.tensor.name} do not lie in order along K, and cannot be prepared")
    terms = dict(weight.terms)
    for variable in terms:
        if (prepared := _term_in_order(gemm, variable)) is not None:
            element = tirx.BufferLoad(prepared.buffer, [gemm.column.var, weight.group.var])
            terms[variable] = element.astype(ir.dtype_of(variable))
            preparations.append(prepared)
    return CodedProblem(gemm, chunk, codes, terms, tuple(preparations))


def _term_in_order(gemm: QuantizedGemm, variable: Var) -> Preparation | None:
    """Prepare a term as `[column, group]`. It is None if the term lies so already, or if its tensor has to stay."""
    weight, term = gemm.weight, gemm.weight.terms[variable]
    if not weight.is_constant or not {gemm.column.var, weight.group.var} <= set(ir.variables([term])):
        return None
    load = max(ir.loads([term]), key=lambda load: prod(ir.shape_of(load.source)), default=None)
    others = [weight.stored_code, weight.value, gemm.activation, gemm.epilogue, *(each.term for each in gemm.row_sums)]
    others += [other for name, other in weight.terms.items() if not name.same_as(variable)]
    if load is None or _follows_groups(load, gemm) or any(x.source.same_as(load.source) for x in ir.loads(others)):
        return None
    narrow = term.astype(_narrowest_type(term))

    def element(column: Var, group: Var) -> Expr:
        return ir.substitute([narrow], {gemm.column.var: column, weight.group.var: group})[0]

    return Preparation.of(gemm.parameters, load.source, (gemm.column.extent, weight.group.extent), element)


def _follows_groups(load: TensorLoad, gemm: QuantizedGemm) -> bool:
    """Whether the elements that a load reads for consecutive groups are neighbours."""
    group, offset = gemm.weight.group.var, ir.flat_index(load.source, list(load.indices))
    samples = ({gemm.column.var: tirx.const(0), group: tirx.const(number)} for number in (0, 1))
    first, second = (ir.substitute([offset], at)[0] for at in samples)
    return ir.constant(ir.analyzer_for([]).simplify(second - first)) == 1


def _narrowest_type(term: Expr) -> str:
    """A byte for an integer that fits one, as a zero point does, and else the term's own type."""
    if ir.is_integer(term):
        low, high = kit.span_of(term)
        for dtype in ("uint8", "int8"):
            if np.iinfo(dtype).min <= low and high <= np.iinfo(dtype).max:
                return dtype
    return ir.dtype_of(term)
