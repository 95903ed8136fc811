"""Prepares the operands: A as magnitudes, signs and choices of a variant, and a block of B as its four variants.

An unsigned operand is made signed by taking 128 from each value. The row's and the column's terms put that back.
"""

from collections.abc import Callable
from dataclasses import dataclass
from math import gcd

import tvm.tirx.script.builder as T
from tvm import tirx
from tvm.ir import Expr, Var

from tunespace.kit import largest
from tunespace_cpu_tiling.gemm.byte_gemm.config import LANES, VARIANTS, ByteConfig, shared_words, words_reached
from tunespace_cpu_tiling.gemm.config import GemmConfig
from tunespace_cpu_tiling.gemm.copies import pack_b, stage_a
from tunespace_cpu_tiling.gemm.problem import StackedProblem, offset_of
from tunespace_cpu_tiling.gemm.words import SIGN_BITS, Words, word

_INVERTED = (0, 0x0000FF00, 0xFF000000, 0xFF00FF00)  # in each variant, the second bytes of which pairs


@dataclass(frozen=True)
class Entries:
    """What the kernel needs of each word of A."""

    magnitudes: Var
    signs: Var
    """For each of a word's two pairs, 1 or -1 in 16 bits."""
    variants: Var
    """Where the variant that a word needs starts, within a step of B."""


@dataclass(frozen=True)
class SplitA:
    """A for the whole stack."""

    entries: Entries
    terms: Var
    """For each row, what has to be added to its sums."""
    place: Callable[[Expr, Expr, int], Expr]
    """Where the entries start for a row, the first step of a block and that block's depth."""


def multiply_add(magnitudes: Expr, signs: Expr, b: Expr, sums: Expr) -> Expr:
    """Add the products of one word of A and a vector of words of B to a vector of sums."""
    unsigned, signed = (tirx.reinterpret("int8x32", words) for words in (tirx.Broadcast(magnitudes, LANES), b))
    pairs = tirx.call_llvm_pure_intrin("int16x16", "llvm.x86.avx2.pmadd.ub.sw", unsigned, signed)
    factors = tirx.reinterpret("int16x16", tirx.Broadcast(signs, LANES))
    return sums + tirx.call_llvm_pure_intrin("int32x8", "llvm.x86.avx2.pmadd.wd", pairs, factors)


def split_a(config: ByteConfig) -> SplitA:
    """In TVM's IR builder: prepare all of A, on all threads."""
    return (_split_shared if config.share else _split_rows)(config, stage_a(config.problem))


def _split_rows(config: ByteConfig, a: Var) -> SplitA:
    """Give each row its own entries, in the order that they are read: `[block, row, step]`."""
    problem, (stacks, m, _, steps) = config.problem, config.problem.extents
    rows = stacks * m
    entries, row_terms = _entries(largest(rows) * steps), T.alloc_buffer((largest(rows),), "int32")

    def place(row: Expr, first_step: Expr, depth: int) -> Expr:
        return first_step * rows + row * depth

    with T.parallel(rows) as row:
        start = _start_of_row(problem, row)
        T.buffer_store(row_terms, 0, [row])
        for first, depth, count in config.blocks:
            words = gcd(LANES, depth) if problem.run == steps else gcd(LANES, depth, first, problem.run)
            terms = T.alloc_buffer((1,), f"int32x{2 * words}", scope="local")
            T.buffer_store(terms, tirx.Broadcast(tirx.const(0, "int32"), 2 * words), [0])
            with T.serial(count) as block, T.serial(depth // words) as piece:
                first_step = first + block * depth
                source = start + offset_of(problem.k, problem.a_layout, first_step + piece * words)
                values = tirx.BufferLoad(a, [tirx.Ramp(source, 1, 4 * words)])
                term = _split_words(config, values, entries, place(row, first_step, depth) + piece * words)
                T.buffer_store(terms, tirx.BufferLoad(terms, [0]) + term, [0])
            T.buffer_store(row_terms, tirx.BufferLoad(row_terms, [row]) + _sum(tirx.BufferLoad(terms, [0])), [row])
    return SplitA(entries, row_terms, place)


def _split_shared(config: ByteConfig, a: Var) -> SplitA:
    """Prepare each word once, in the order of A itself. A row's term is the sum of its pieces' terms."""
    problem, (stacks, m, _, steps) = config.problem, config.problem.extents
    words, count, rows = shared_words(problem), words_reached(problem), stacks * m
    entries, piece_terms = _entries(count), T.alloc_buffer((count // words,), "int32")
    starts, row_terms = (T.alloc_buffer((rows,), "int32") for _ in range(2))

    def place(row: Expr, step: Expr, depth: int) -> Expr:
        return tirx.BufferLoad(starts, [row]) + (offset_of(problem.k, problem.a_layout, step) >> 2)

    with T.parallel(count // words) as piece:
        values = tirx.BufferLoad(a, [tirx.Ramp(piece * 4 * words, 1, 4 * words)])
        T.buffer_store(piece_terms, _sum(_split_words(config, values, entries, piece * words)), [piece])
    with T.parallel(rows) as row:
        T.buffer_store(starts, _start_of_row(problem, row) >> 2, [row])
        total = T.alloc_buffer((1,), "int32", scope="local")
        T.buffer_store(total, 0, [0])
        with T.serial(steps // problem.run) as run:
            first = T.Bind(place(row, run * problem.run, problem.run) // words)
            with T.serial(problem.run // words) as piece:
                T.buffer_store(total, tirx.BufferLoad(total, [0]) + tirx.BufferLoad(piece_terms, [first + piece]), [0])
        T.buffer_store(row_terms, tirx.BufferLoad(total, [0]), [row])
    return SplitA(entries, row_terms, place)


def _entries(count: int) -> Entries:
    return Entries(*(T.alloc_buffer((count,), dtype) for dtype in ("int32", "int32", "uint16")))


def _start_of_row(problem: StackedProblem, row: Expr) -> Expr:
    m = problem.extents[1]
    return problem.start_of(problem.a_layout, row // m) + offset_of(problem.gemm.m, problem.a_layout, row % m)


def _sum(vector: Expr) -> Expr:
    return tirx.call_llvm_pure_intrin("int32", "llvm.vector.reduce.add", vector)


def _split_words(config: ByteConfig, values: Expr, entries: Entries, place: Expr) -> Expr:
    """Store the entries for some words of A, and return each pair's part of the row's term."""
    count, types = values.ty.dtype.lanes // 4, _types(config)

    def store(buffer: Var, value: Expr) -> None:
        T.buffer_store(buffer, value, [tirx.Ramp(place, 1, count) if count > 1 else place])

    def as_words(dtype: str) -> str:
        return f"{dtype}x{count}" if count > 1 else dtype

    def short(number: int) -> Expr:
        return tirx.Broadcast(tirx.const(number, "int16"), 2 * count)

    def byte(number: int) -> Expr:
        return tirx.Broadcast(tirx.const(number, "uint8"), 4 * count)

    bits = T.Bind(values.astype(f"uint8x{4 * count}") ^ byte(0x80 * (types.a_type == "uint8")))
    store(entries.magnitudes, tirx.reinterpret(as_words("int32"), tirx.min(bits, (bits ^ byte(0xFF)) + byte(1))))
    pairs = T.Bind(tirx.reinterpret(f"int16x{2 * count}", bits))
    first, second = T.Bind(pairs << short(8) >> short(8)), T.Bind(pairs >> short(8))
    store(entries.signs, tirx.reinterpret(as_words("int32"), first >> short(15) | short(1)))
    differ = T.Bind((first ^ second) >> short(15))  # all ones where the signs differ
    choices = tirx.reinterpret(as_words("int32"), differ & short(config.width))
    store(entries.variants, (choices + (choices >> 15)).astype(as_words("uint16")))  # the second pair counts double
    terms = (first + second) * short(128 * (types.b_type == "uint8")) - (second & differ)
    return terms.astype(f"int32x{2 * count}")


def pack_variants(config: ByteConfig, variants: Var, terms: Var, depth: int, corner: tuple[Expr, Expr, Expr]) -> None:
    """Copy a block of B to `variants[step, variant, column]`, and add to its columns' `terms`.

    `corner` is the block's product in the stack, its first step and its first column.
    """
    types, width = _types(config), config.width
    plain = T.alloc_buffer((depth * width,), "int32")
    pack_b(GemmConfig(config.problem, config.target, 1, config.vectors, 1, depth, 1, True), plain, *corner)
    to_signed = SIGN_BITS * (types.b_type == "uint8")
    with T.serial(config.vectors) as vector:
        slot = [tirx.Ramp(vector * LANES, 1, LANES)]
        with T.serial(depth) as step:
            words = tirx.BufferLoad(plain, [tirx.Ramp(step * width + vector * LANES, 1, LANES)])
            signed = T.Bind(words ^ tirx.Broadcast(word(to_signed), LANES))
            for index, inverted in enumerate(_INVERTED):
                place = tirx.Ramp((step * VARIANTS + index) * width + vector * LANES, 1, LANES)
                T.buffer_store(variants, signed ^ tirx.Broadcast(word(inverted), LANES), [place])
            if types.a_type == "uint8":  # 128 times the column's values, each of which may itself have lost 128
                lost = tirx.Broadcast(word(4 * 128 * 128 * bool(to_signed)), LANES)
                total = multiply_add(word(SIGN_BITS), word(0x00010001), signed, tirx.BufferLoad(terms, slot) + lost)
                T.buffer_store(terms, total, slot)


def _types(config: ByteConfig) -> Words:
    assert config.problem.words is not None
    return config.problem.words
