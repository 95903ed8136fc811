"""Prepares the operands: A as magnitudes, signs and choices of a variant, and a block of B as its four variants.

An unsigned operand is made signed by taking 128 from each value. The row's and the column's terms put that back.
"""

from dataclasses import dataclass
from math import gcd

import tvm.tirx.script.builder as T
from tvm import tirx
from tvm.ir import Expr, Var

from tunespace_cpu_tiling.gemm.byte_gemm.config import LANES, VARIANTS, ByteConfig
from tunespace_cpu_tiling.gemm.config import GemmConfig
from tunespace_cpu_tiling.gemm.copies import pack_b, stage_a
from tunespace_cpu_tiling.gemm.problem import offset_of
from tunespace_cpu_tiling.gemm.words import SIGN_BITS, Words, word

_INVERTED = (0, 0x0000FF00, 0xFF000000, 0xFF00FF00)  # in each variant, the second bytes of which pairs


@dataclass(frozen=True)
class SplitA:
    """A for the whole stack. The first three buffers have an entry for each word, as `[block, row, step]`."""

    magnitudes: Var
    signs: Var
    """For each of a word's two pairs, 1 or -1 in 16 bits."""
    variants: Var
    """Where the variant that a word needs starts, within a step of B."""
    terms: Var
    """For each row, what has to be added to its sums."""


def multiply_add(magnitudes: Expr, signs: Expr, b: Expr, sums: Expr) -> Expr:
    """Add the products of one word of A and a vector of words of B to a vector of sums."""
    unsigned, signed = (tirx.reinterpret("int8x32", words) for words in (tirx.Broadcast(magnitudes, LANES), b))
    pairs = tirx.call_llvm_pure_intrin("int16x16", "llvm.x86.avx2.pmadd.ub.sw", unsigned, signed)
    factors = tirx.reinterpret("int16x16", tirx.Broadcast(signs, LANES))
    return sums + tirx.call_llvm_pure_intrin("int32x8", "llvm.x86.avx2.pmadd.wd", pairs, factors)


def split_a(config: ByteConfig) -> SplitA:
    """In TVM's IR builder: prepare all of A, on all threads."""
    problem, (stacks, m, _, steps) = config.problem, config.problem.extents
    a, rows = stage_a(problem), stacks * m
    magnitudes, signs, variants = (T.alloc_buffer((rows * steps,), dtype) for dtype in ("int32", "int32", "uint16"))
    split = SplitA(magnitudes, signs, variants, T.alloc_buffer((rows,), "int32"))
    with T.parallel(rows) as row:
        start = problem.start_of(problem.a_layout, row // m) + offset_of(problem.gemm.m, problem.a_layout, row % m)
        T.buffer_store(split.terms, 0, [row])
        for first, depth, count in config.blocks:
            words = gcd(LANES, depth) if problem.run == steps else gcd(LANES, depth, first, problem.run)
            terms = T.alloc_buffer((1,), f"int32x{2 * words}", scope="local")
            T.buffer_store(terms, tirx.Broadcast(tirx.const(0, "int32"), 2 * words), [0])
            with T.serial(count) as block, T.serial(depth // words) as piece:
                source = start + offset_of(problem.k, problem.a_layout, first + block * depth + piece * words)
                place = (first + block * depth) * rows + row * depth + piece * words
                term = _split_words(config, tirx.BufferLoad(a, [tirx.Ramp(source, 1, 4 * words)]), split, place)
                T.buffer_store(terms, tirx.BufferLoad(terms, [0]) + term.astype(f"int32x{2 * words}"), [0])
            total = tirx.call_llvm_pure_intrin("int32", "llvm.vector.reduce.add", tirx.BufferLoad(terms, [0]))
            T.buffer_store(split.terms, tirx.BufferLoad(split.terms, [row]) + total, [row])
    return split


def _split_words(config: ByteConfig, values: Expr, split: SplitA, place: Expr) -> Expr:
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
    store(split.magnitudes, tirx.reinterpret(as_words("int32"), tirx.min(bits, (bits ^ byte(0xFF)) + byte(1))))
    pairs = T.Bind(tirx.reinterpret(f"int16x{2 * count}", bits))
    first, second = T.Bind(pairs << short(8) >> short(8)), T.Bind(pairs >> short(8))
    store(split.signs, tirx.reinterpret(as_words("int32"), first >> short(15) | short(1)))
    differ = T.Bind((first ^ second) >> short(15))  # all ones where the signs differ
    choices = tirx.reinterpret(as_words("int32"), differ & short(config.width))
    store(split.variants, (choices + (choices >> 15)).astype(as_words("uint16")))  # the second pair counts double
    return (first + second) * short(128 * (types.b_type == "uint8")) - (second & differ)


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
