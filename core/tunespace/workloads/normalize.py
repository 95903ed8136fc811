"""One form for functions that differ in nothing that matters, and a refusal for those that cannot be tuned."""

from collections import Counter
from contextlib import suppress
from math import prod

import tvm
import tvm_ffi
from tvm import s_tir, tirx
from tvm.ir import TensorLoad

from tunespace.api import ir
from tunespace.api.names import with_plain_names
from tunespace.errors import TunespaceError, summary
from tunespace.workloads.fingerprint import fingerprint

MAX_ELEMENTS = 2**31 - 1
"""In one tensor: kernels index with 32 bits."""

MAX_BYTES = 64 << 30
"""In all the tensors of a function."""


def normalize(func: tirx.PrimFunc, name: str) -> tirx.PrimFunc:
    fingerprint(func)  # refuses one that is too deep for TVM, which would overflow the stack
    _require_tunable(func, name)
    attrs = {"global_symbol": "main", "tirx.noalias": True, "s_tir": True}
    func = tirx.PrimFunc(func.params, func.body, func.ret_type).with_attrs(attrs)
    func = _narrow_indices(_unique_block_names(with_plain_names(_hide_own_reads(_total_first(func)))))
    try:
        s_tir.Schedule(func)
    except (ValueError, RuntimeError) as error:
        raise TunespaceError(f"TVM cannot schedule {name}: {summary(error)}") from None
    return func


def _require_tunable(func: tirx.PrimFunc, name: str) -> None:
    if not isinstance(func.body, s_tir.SBlockRealize) or len(ir.blocks_of(func)) < 2:
        raise TunespaceError(
            f"{name} has no blocks to schedule; declare it with @T.prim_func(s_tir=True) and compute "
            "inside `with T.sblock(...)`"
        )
    tensors = [x for x in func.params if ir.is_buffer(x)]
    for parameter in func.params:
        if not ir.is_buffer(parameter) and not isinstance(parameter.ty, tvm.ir.PrimType):
            raise TunespaceError(f"{name}: parameter {parameter.name} is a bare handle; give it a T.Buffer type")
    buffers = tensors + list(func.body.block.alloc_buffers)
    if symbols := ir.variables([[*x.shape, *x.strides] for x in buffers]):
        names = ", ".join(x.name for x in symbols)
        raise TunespaceError(f"{name} has symbolic dimensions ({names}); tuning needs a fixed size for each")
    for buffer in buffers:
        if not 0 < (elements := prod(ir.shape_of(buffer))) <= MAX_ELEMENTS:
            raise TunespaceError(f"{name}: {buffer.name} has {elements} elements; the range is 1 to {MAX_ELEMENTS}")
    if (size := sum(prod(ir.shape_of(x)) * ir.bytes_of(ir.dtype_of(x)) for x in buffers)) > MAX_BYTES:
        raise TunespaceError(f"{name}: its tensors take {size >> 30} GiB; the limit is {MAX_BYTES >> 30}")
    written = {x.source for block in ir.blocks_of(func) for x in block.writes}
    if not written.intersection(tensors):
        raise TunespaceError(f"{name} writes none of its parameters, so there is no result to check")


def _total_first(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """`c = x + c` becomes `c = c + x`, the only order that intrinsics match."""

    def commute(store: tirx.BufferStore) -> tirx.BufferStore:
        value = store.value
        if isinstance(value, tirx.Add) and isinstance(value.b, TensorLoad) and value.b.source.same_as(store.buffer):
            return tirx.BufferStore(store.buffer, tirx.Add(value.b, value.a), store.indices)
        return store

    return tvm_ffi.structural_map(func, (tirx.BufferStore, commute))


def _hide_own_reads(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """TVM runs no block in parallel that reads what it writes, even if each element reads only itself."""

    def hide(block: s_tir.SBlock) -> s_tir.SBlock:
        store, axes = block.body, [x.var for x in block.iter_vars]
        if not isinstance(store, tirx.BufferStore) or not tvm_ffi.structural_equal(list(store.indices), axes):
            return block
        own = [x for x in ir.loads(store.value) if x.source.same_as(store.buffer)]
        if not own or not all(tvm_ffi.structural_equal(x.indices, store.indices) for x in own):
            return block
        return ir.replace_block(block, reads=[x for x in block.reads if not x.source.same_as(store.buffer)])

    return tvm_ffi.structural_map(func, (s_tir.SBlock, hide))


def _unique_block_names(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Traces find blocks by name."""
    names = Counter(x.name_hint for x in ir.blocks_of(func))
    taken = set(names)

    def rename(block: s_tir.SBlock) -> s_tir.SBlock:
        names[block.name_hint] -= 1
        if names[block.name_hint] == 0:
            return block
        name = next(x for i in range(1, len(taken) + 2) if (x := f"{block.name_hint}_{i}") not in taken)
        taken.add(name)
        return ir.replace_block(block, name_hint=name)

    return tvm_ffi.structural_map(func, (s_tir.SBlock, rename))


def _narrow_indices(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Index with 32 bits: it is faster on a GPU, nvcc refuses vectors of 64, and intrinsics expect it."""
    stored = [x.value for x in ir.find_all(func, tirx.BufferStore)]
    if any(ir.dtype_of(x.value) == "int64" and ir.find_all(x, tirx.Mul) for x in ir.find_all(stored, tirx.Cast)):
        return func  # a product of indices that becomes data may need its 64 bits
    with suppress(RuntimeError, ValueError):  # TVM refuses a function that holds 64-bit data
        narrowed = tirx.transform.ForceNarrowIndexToInt32()(tvm.IRModule({"main": func}))["main"]
        if fingerprint(narrowed) == fingerprint(func):  # it also narrows 64-bit arithmetic on data
            return narrowed
    return func
