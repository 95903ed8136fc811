"""Turns a chunk of codes into vectors of float32 weights, with every rounding that the function makes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import tvm.tirx.script.builder as T
from tvm import tirx
from tvm.ir import Expr, Var
from tvm_ffi import structural_map

from tunespace.api import Target
from tunespace.kit import Axis, CodedWeight, analyzer_over, ir
from tunespace_cpu_tiling.building import Index, in_steps, load_vector, on_stack, prefetch, repeated
from tunespace_cpu_tiling.quantized.problem import CodedProblem

_TABLE_SIZE = 16
_PERMUTES = {16: "llvm.x86.avx512.permvar.sf.512", 8: "llvm.x86.avx2.permps"}  # by the lanes of a vector


def can_look_up(problem: CodedProblem, target: Target) -> bool:
    """Whether a table of the weights for all codes fits one or two registers, and an instruction can index them."""
    is_x86 = target.attributes.get("mtriple", "").startswith("x86")
    return problem.chunk.bits == 4 and is_x86 and target.has_feature("avx2") and _takes_every_code(problem.gemm.weight)


def _takes_every_code(weight: CodedWeight) -> bool:
    """Whether the function's own tables have an entry for all 16 codes. Its codes may have fewer bits than that."""
    analyzer = analyzer_over([Axis(weight.code, _TABLE_SIZE)])
    return all(
        analyzer.can_prove(tirx.all(index >= 0, index < size))
        for load in ir.loads([weight.value])
        for index, size in zip(load.indices, ir.shape_of(load.source), strict=True)
        if weight.code in ir.variables([index])
    )


@dataclass(frozen=True)
class Decoder:
    """Decodes the columns of one *strip*, which is a task's part of N. Its methods write to the IR builder."""

    problem: CodedProblem
    looks_up: bool
    """If true, it decodes the 16 possible codes once for each chunk, and looks the chunk's own codes up among them."""
    staged: Mapping[Var, Var]
    """The strip's copy of each term, as `[column, group]`. Its type has 32 bits or more, so a load can broadcast it."""

    @staticmethod
    def of(problem: CodedProblem, looks_up: bool, strip: int) -> "Decoder":
        """Allocate one thread's memory, for strips of up to this many columns."""
        size = strip * problem.gemm.weight.group.extent
        staged = {variable: T.alloc_buffer((size,), _staged_type(variable)) for variable in problem.terms}
        return Decoder(problem, looks_up, staged)

    def stage_terms(self, first_column: Expr, columns: int) -> None:
        """Copy the terms of a new strip."""
        gemm, group = self.problem.gemm, self.problem.gemm.weight.group
        with T.serial(columns) as slot:

            def copy(start: Index, length: int) -> None:
                for variable, buffer in self.staged.items():
                    with T.vectorized(length) as lane:
                        at = {gemm.column.var: self._column(first_column + slot), group.var: start + lane}
                        (term,) = ir.substitute([self.problem.terms[variable]], at)
                        T.buffer_store(buffer, term.astype(ir.dtype_of(buffer)), [slot * group.extent + start + lane])

            in_steps(group.extent, self.problem.lanes, copy)

    def start_of(self, column: Expr) -> Expr:
        """Where a column's codes start in their tensor."""
        return self._column(column) * self._elements(self.problem.gemm.depth.extent)

    def fetch_ahead(self, column: Expr, depth: Expr) -> None:
        """Ask for the cache line that has the code at this place."""
        prefetch(self.problem.codes, self.start_of(column) + depth // self._codes_per_element)

    def weights(self, start: Expr, slot: Expr, chunk: Expr) -> Iterator[Expr]:
        """The vectors of one chunk, each written when it is asked for. `slot` is the column's place in the strip."""
        problem, lanes = self.problem, self.problem.lanes
        if problem.gemm.weight.is_plain:
            return self._widened(start + chunk * problem.chunk.size)
        group = chunk // (problem.gemm.group_size // problem.chunk.size)
        place = slot * problem.gemm.weight.group.extent + group
        terms = {variable: T.Bind(tirx.BufferLoad(buffer, [place])) for variable, buffer in self.staged.items()}
        fields = self._fields(start + chunk * self._elements(problem.chunk.size))
        if self.looks_up:
            table = [self._decoded(tirx.Ramp(first, 1, lanes), terms) for first in range(0, _TABLE_SIZE, lanes)]
            return (_looked_up(table, each) for each in fields)
        return (self._decoded(each & (2**problem.chunk.bits - 1), terms) for each in fields)

    def _column(self, column: Expr) -> Expr:
        """A tile that reaches past the last column computes that one again."""
        return tirx.min(column, self.problem.gemm.column.extent - 1)

    @property
    def _codes_per_element(self) -> int:
        return 8 * ir.bytes_of(ir.dtype_of(self.problem.codes)) // self.problem.chunk.bits

    def _elements(self, codes: int) -> int:
        return codes // self._codes_per_element

    def _widened(self, offset: Expr) -> Iterator[Expr]:
        """The vectors of a chunk of 16-bit floats."""
        codes, lanes = self.problem.codes, self.problem.lanes
        for start in range(0, self.problem.chunk.size, lanes):
            vector = load_vector(codes, offset + start, lanes)
            if ir.dtype_of(codes) == "bfloat16":  # TVM would convert the bits of such a vector as whole numbers
                bits = tirx.reinterpret(f"uint16x{lanes}", vector).astype(f"uint32x{lanes}")
                vector = tirx.reinterpret(f"float32x{lanes}", bits << tirx.const(16, "uint32"))
            yield T.Bind(vector.astype(f"float32x{lanes}"))

    def _fields(self, offset: Expr) -> Iterator[Expr]:
        """Vectors of int32 that have a chunk's codes in their lowest bits, in the order of `Chunk.order`."""
        chunk, lanes = self.problem.chunk, self.problem.lanes
        if chunk.bits == 8:
            count = self._elements(lanes)
            for vector in range(chunk.vectors):
                elements = load_vector(self.problem.codes, offset + vector * count, count)
                yield tirx.reinterpret(f"uint8x{lanes}", elements).astype(f"int32x{lanes}")
            return
        elements = load_vector(self.problem.codes, offset, self._elements(chunk.size))
        words = tirx.reinterpret(f"uint32x{chunk.words}", elements)
        if chunk.words < lanes:
            shifts = [tirx.const(lane // chunk.words * chunk.vectors * 4, "uint32") for lane in range(lanes)]
            words = repeated(words, lanes) >> tirx.Shuffle(shifts, list(range(lanes)))
        words = T.Bind(words)
        for vector in range(chunk.vectors):
            yield tirx.reinterpret(f"int32x{lanes}", words >> tirx.const(4 * vector, "uint32"))

    def _decoded(self, codes: Expr, terms: Mapping[Var, Expr]) -> Expr:
        """Apply the function's own arithmetic to a vector of codes. TVM vectorises it, and LLVM drops the buffers."""
        weight, lanes = self.problem.gemm.weight, self.problem.lanes
        given, result = on_stack(lanes, "int32"), on_stack(lanes, "float32")
        T.buffer_store(given, codes, [tirx.Ramp(0, 1, lanes)])
        with T.vectorized(lanes) as lane:
            value = _with_staged_terms(weight.value.astype("float32"), terms)
            T.buffer_store(result, ir.substitute([value], {weight.code: tirx.BufferLoad(given, [lane])})[0], [lane])
        return T.Bind(load_vector(result, 0, lanes))


def _staged_type(term: Var) -> str:
    dtype = ir.dtype_of(term)
    return dtype if ir.bytes_of(dtype) >= 4 else "float32" if ir.is_float(dtype) else "int32"


def _with_staged_terms(value: Expr, terms: Mapping[Var, Expr]) -> Expr:
    """`value` with the wide copies of its terms, which are not narrowed where they would only be widened again."""

    def in_float32(step: Expr) -> Expr:  # one step in float32 that is then rounded gives the same as one in 16 bits
        if (dtype := ir.dtype_of(step)) not in ("float16", "bfloat16"):
            return step
        return type(step)(step.a.astype("float32"), step.b.astype("float32")).astype(dtype)

    def wide_term(cast: tirx.Cast) -> Expr:
        return terms[cast.value].astype(ir.dtype_of(cast)) if cast.value in terms else cast

    value = structural_map([value], ((tirx.Add, tirx.Sub, tirx.Mul), in_float32))
    return ir.substitute_cast(structural_map(value, (tirx.Cast, wide_term)), terms)[0]


def _looked_up(table: list[Expr], fields: Expr) -> Expr:
    """The table's entries for the lowest four bits of each lane. The instruction ignores the higher ones."""
    lanes, fields = fields.ty.dtype.lanes, T.Bind(fields)
    low, *high = (tirx.call_llvm_pure_intrin(f"float32x{lanes}", _PERMUTES[lanes], half, fields) for half in table)
    if not high:
        return T.Bind(low)
    fourth_bit = tirx.reinterpret(f"float32x{lanes}", fields << 28)  # as the sign, by which the instruction chooses
    return T.Bind(tirx.call_llvm_pure_intrin(f"float32x{lanes}", "llvm.x86.avx.blendv.ps.256", low, *high, fourth_bit))
