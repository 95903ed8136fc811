"""The names in a function. They do not change its meaning, but traces find blocks by them, and source prints them."""

import re
from collections.abc import Sequence

import tvm_ffi
from tvm import s_tir, tirx
from tvm.ir import Var

from tunespace.kit import ir


def plain(name: str) -> str:
    """A name that is safe in generated source. TVM itself turns the punctuation that is left into underscores."""
    return re.sub(r"[^A-Za-z0-9_.:-]", "_", name)[:200]


def names_of(func: tirx.PrimFunc) -> list[str]:
    """The names of a function's blocks, and then of its buffers. Equal functions list them in the same order."""
    return [block.name_hint for block in ir.blocks_of(func)] + [buffer.name for buffer in _buffers(func)]


def with_names(func: tirx.PrimFunc, names: Sequence[str]) -> tirx.PrimFunc:
    """`func` with the names that `names_of` gave for an equal function."""
    if list(names) == (own := names_of(func)):
        return func
    if len(names) != len(own):
        raise ValueError("it was made for another function")
    blocks = len(ir.blocks_of(func))
    by_block = dict(zip(own[:blocks], names, strict=False))
    renaming = (s_tir.SBlock, lambda block: ir.replace_block(block, name_hint=by_block[block.name_hint]))
    func = tvm_ffi.structural_map(func, renaming)
    return s_tir.renew_defs(_renamed(func, dict(zip(_buffers(func), map(plain, names[blocks:]), strict=True))))


def with_plain_names(func: tirx.PrimFunc) -> tirx.PrimFunc:
    return _renamed(func, {variable: plain(variable.name) for variable in ir.find_all(func, Var)})


def _buffers(func: tirx.PrimFunc) -> list[Var]:
    allocated = (buffer for block in ir.blocks_of(func) for buffer in block.alloc_buffers)
    return [*filter(ir.is_buffer, func.params), *allocated]


def _renamed(func: tirx.PrimFunc, names: dict[Var, str]) -> tirx.PrimFunc:
    fresh = {variable: Var(name, variable.ty) for variable, name in names.items() if name != variable.name}
    return tvm_ffi.structural_map(func, (Var, lambda variable: fresh.get(variable, variable))) if fresh else func
