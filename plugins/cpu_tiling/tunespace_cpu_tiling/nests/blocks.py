"""The blocks of a function, without those whose results are not worth storing."""

from math import prod

from tvm import s_tir, tirx
from tvm.ir import Expr, TensorLoad, Var
from tvm_ffi import structural_equal, structural_map

from tunespace.api import Declined
from tunespace.kit import ir, largest

_MOST_BLOCKS = 64


def plain_blocks(func: tirx.PrimFunc) -> list[s_tir.SBlock] | Declined:
    """Blocks that are one store each, run once for each point of their axes, and write a buffer of their own.

    The regions that they declare to read are not kept up to date.
    """
    blocks = []
    for statement in ir.statements(func.body.block.body):
        if isinstance(block := block_in(statement), Declined):
            return block
        if not isinstance(block.body, tirx.BufferStore) or block.match_buffers or block.alloc_buffers:
            return Declined(f"block {block.name_hint} is more than one store")
        blocks.append(block)
    written = [block.body.buffer for block in blocks]
    if len(blocks) > _MOST_BLOCKS or len(set(written)) < len(written):
        return Declined(f"has more than {_MOST_BLOCKS} blocks, or several that write one tensor")
    for position, block in enumerate(blocks):
        if any(_reads(block, buffer) for buffer in written[position + 1 :]):
            return Declined(f"block {block.name_hint} reads a tensor before it is written")
    kept, parameters = [], set(func.params)
    while blocks:
        block, *blocks = blocks
        readers = [reader for reader in blocks if _reads(reader, block.body.buffer)]
        if block.body.buffer not in parameters and _is_elementwise(block) and _is_better_inlined(block, readers):
            blocks = [_with_inlined(reader, block) for reader in blocks]
        else:
            kept.append(block)
    return kept


def block_in(statement: tirx.Stmt) -> s_tir.SBlock | Declined:
    """The one block of a loop nest, if it runs once for each point of its axes."""
    extents: dict[Expr, int | None] = {}
    while isinstance(statement, tirx.For) and ir.constant(statement.min) == 0:
        extents[statement.loop_var], statement = ir.constant(statement.extent), statement.body
    if not isinstance(statement, s_tir.SBlockRealize):
        return Declined("has statements outside its blocks, or blocks that share their loops")
    block, loops = statement.block, set(extents)
    covered = [
        1 if ir.constant(value) == 0 else extents.pop(value.value if isinstance(value, tirx.Cast) else value, None)
        for value in statement.iter_values
    ]
    wanted = [ir.constant(axis.dom.extent) if ir.constant(axis.dom.min) == 0 else -1 for axis in block.iter_vars]
    is_regular = covered == wanted and all(covered) and set(extents.values()) <= {1}
    if not is_regular or not ir.constant(statement.predicate) or loops & set(ir.variables(block.body)):
        return Declined(f"block {block.name_hint} does not run once for each point of its axes")
    return block


def _reads(block: s_tir.SBlock, buffer: Var) -> bool:
    return any(load.source.same_as(buffer) for load in ir.loads(block.body))


def _is_elementwise(block: s_tir.SBlock) -> bool:
    """Whether a block defines each element of its buffer by an expression of that element's indices."""
    store, axes = block.body, ir.spatial_axes(block)
    is_whole = ir.shape_of(store.buffer) == tuple(ir.integer(axis.dom.extent) for axis in axes)
    is_in_order = structural_equal(list(store.indices), [axis.var for axis in block.iter_vars])
    return is_whole and is_in_order and not _reads(block, store.buffer)


def _is_better_inlined(block: s_tir.SBlock, readers: list[s_tir.SBlock]) -> bool:
    """Whether a block only moves elements, or has one reader that computes no element twice."""

    def points(of: s_tir.SBlock) -> int:
        return largest(prod(ir.integer(axis.dom.extent) for axis in of.iter_vars))

    value = block.body.value
    while ir.is_branch(value) and isinstance(value.args[2], tirx.FloatImm | tirx.IntImm):
        value = value.args[1]
    if isinstance(value, TensorLoad):
        return True
    return len(readers) == 1 and points(readers[0]) <= points(block)


def _with_inlined(reader: s_tir.SBlock, producer: s_tir.SBlock) -> s_tir.SBlock:
    def inlined(load: TensorLoad) -> Expr:
        if not load.source.same_as(producer.body.buffer):
            return load
        at = {axis.var: index for axis, index in zip(producer.iter_vars, load.indices, strict=True)}
        return ir.substitute_cast([producer.body.value], at)[0]

    return ir.replace_block(reader, body=structural_map([reader.body], (TensorLoad, inlined))[0])
