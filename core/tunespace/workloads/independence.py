"""Find the loop nests that work on some intermediate buffers, and an axis along which their work is independent."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from math import gcd

from tvm import s_tir, tirx
from tvm.ir import Call, Expr, Var
from tvm_ffi import structural_equal

from tunespace.kit import ir


@dataclass(frozen=True)
class Division:
    """A way to divide some nests, and every buffer that they write, into the same number of equal parts.

    Part `p` of each nest touches only part `p` of each of those buffers, so the parts can run one after another.
    """

    axes: Sequence[tirx.IterVar]
    """The axis to divide in each nest."""
    dimensions: Mapping[Var, int]
    """The dimension to divide in each buffer."""
    parts: int


@dataclass(frozen=True)
class _Access:
    buffer: Var
    indices: Sequence[Expr]


def buffers_in(root: object) -> set[Var]:
    return {variable for variable in ir.find_all(root, Var) if ir.is_buffer(variable)}


def written_in(root: object) -> set[Var]:
    return {store.buffer for store in ir.find_all(root, tirx.BufferStore)}


def has_only_plain_accesses(func: tirx.PrimFunc) -> bool:
    """Whether the function is a list of loop nests that reach memory only by loads and stores, and by no pointer."""
    root = func.body.block
    if not all(isinstance(nest, tirx.For | s_tir.SBlockRealize) for nest in ir.statements(root.body)):
        return False
    if ir.find_all(root, tirx.Evaluate, tirx.DeclBuffer) or any(block.match_buffers for block in ir.blocks_of(root)):
        return False
    return not any(map(_takes_an_address, ir.find_all(root, Call))) and not any(b.strides for b in root.alloc_buffers)


def _takes_an_address(call: Call) -> bool:
    takes_a_buffer = any(isinstance(argument, Var) and ir.is_buffer(argument) for argument in call.args)
    return takes_a_buffer or getattr(call.op, "name", "").endswith("address_of")


def around(
    nests: Sequence[tirx.Stmt], buffers: Collection[Var]
) -> tuple[list[tirx.Stmt], list[tirx.Stmt], list[tirx.Stmt]]:
    """Sort the nests into three groups that can run in turn. The middle group has every nest that touches `buffers`.

    It also has each nest that must run between two of those. Nests that depend on each other keep their order.
    """
    touched, written = [buffers_in(nest) for nest in nests], [written_in(nest) for nest in nests]

    def with_dependents(order: Sequence[int]) -> set[int]:
        found: set[int] = set()
        for i in order:
            depends = any(written[i] & touched[j] or touched[i] & written[j] for j in found)
            if depends or touched[i].intersection(buffers):
                found.add(i)
        return found

    order = range(len(nests))
    not_earlier, not_later = with_dependents(order), with_dependents(order[::-1])
    return (
        [nests[i] for i in order if i not in not_earlier],
        [nests[i] for i in order if i in not_earlier and i in not_later],
        [nests[i] for i in order if i in not_earlier and i not in not_later],
    )


def only_block(nest: tirx.Stmt) -> s_tir.SBlockRealize | None:
    """The block of a nest that is nothing but serial loops of constant length around one unconditional block."""
    while isinstance(nest, tirx.For):
        is_constant = ir.constant(nest.min) == 0 and ir.constant(nest.extent) is not None and nest.step is None
        if nest.kind != tirx.ForKind.SERIAL or not is_constant:
            return None
        nest = nest.body
    is_plain = isinstance(nest, s_tir.SBlockRealize) and ir.constant(nest.predicate) and len(ir.blocks_of(nest)) == 1
    return nest if is_plain and not nest.block.alloc_buffers else None


def loop_of(nest: tirx.Stmt, axis: tirx.IterVar) -> tirx.For | None:
    """The loop that runs over the whole of a block's axis, and has no other use."""
    (realize,) = ir.find_all(nest, s_tir.SBlockRealize)
    values = {own.var: value for own, value in zip(realize.block.iter_vars, realize.iter_values, strict=True)}
    own_value = values.pop(axis.var)
    for loop in ir.find_all(nest, tirx.For):
        covers = ir.constant(axis.dom.min) == 0 and ir.constant(axis.dom.extent) == ir.constant(loop.extent)
        if loop.loop_var.same_as(own_value) and covers:
            return None if loop.loop_var in ir.variables([*values.values(), realize.block]) else loop
    return None


def is_repeatable(nests: Sequence[tirx.Stmt], buffer: Var) -> bool:
    """Whether running the nests twice leaves in `buffer` what running them once does: they ignore its old values."""
    first, *others = (nest for nest in nests if buffer in buffers_in(nest))
    if buffer in written_in(others):
        return False
    (block,) = ir.blocks_of(first)
    if all(not load.source.same_as(buffer) for load in ir.loads(block)):
        return True
    if block.init is None or any(load.source.same_as(buffer) for load in ir.loads(block.init)):
        return False
    own = [access.indices for access in _accesses(block, {buffer})]
    return buffer in written_in(block.init) and all(structural_equal(indices, own[0]) for indices in own)


def find_division(nests: Sequence[tirx.Stmt], buffer: Var, dimension: int) -> Division | None:
    """The division that cuts one dimension of `buffer`, or None if the nests' work is not independent along it.

    `only_block` must accept each nest.
    """
    written = written_in(list(nests))
    accesses = [_accesses(ir.blocks_of(nest)[0], written) for nest in nests]
    axes: dict[int, tirx.IterVar] = {}
    dimensions = {buffer: dimension}
    # A buffer's dimension decides the axis of each nest that touches it, which decides the nest's other buffers.
    for _ in nests:
        for i, nest in enumerate(nests):
            known = [access for access in accesses[i] if access.buffer in dimensions]
            if i in axes or not known:
                continue
            if (axis := _axis_along(nest, known[0], dimensions[known[0].buffer])) is None:
                return None
            axes[i] = axis
            for access in accesses[i]:
                along = [d for d in range(len(access.indices)) if _moves_with(nest, axis, access, d)]
                if not along or dimensions.setdefault(access.buffer, along[0]) not in along:
                    return None
    if len(axes) < len(nests):
        return None
    sizes = [axis.dom.extent for axis in axes.values()] + [each.shape[d] for each, d in dimensions.items()]
    parts = gcd(*map(int, sizes))
    return Division([axes[i] for i in range(len(nests))], dimensions, parts) if parts > 1 else None


def _accesses(block: s_tir.SBlock, buffers: Collection[Var]) -> list[_Access]:
    accesses = [_Access(load.source, load.indices) for load in ir.loads(block)]
    accesses += [_Access(store.buffer, store.indices) for store in ir.find_all(block, tirx.BufferStore)]
    return [access for access in accesses if access.buffer in buffers]


def _axis_along(nest: tirx.Stmt, access: _Access, dimension: int) -> tirx.IterVar | None:
    axes = (axis for axis in ir.spatial_axes(ir.blocks_of(nest)[0]) if _moves_with(nest, axis, access, dimension))
    return next((axis for axis in axes if loop_of(nest, axis) is not None), None)


def _moves_with(nest: tirx.Stmt, axis: tirx.IterVar, access: _Access, dimension: int) -> bool:
    """Whether each part of the axis stays within the same part of the dimension, when both are divided equally.

    That holds for `x[i]`, and also for the `x[i // 4]` and `x[i * 4 + j]` of a reshape. If it holds for some number
    of parts, it holds for each divisor of that number.
    """
    index = access.indices[dimension]
    extent, size = ir.constant(axis.dom.extent) or 1, ir.constant(access.buffer.shape[dimension]) or 1
    if (parts := gcd(extent, size)) == 1 or axis.var not in ir.variables(index) or ir.loads(index):
        return False
    part_of_axis = (axis.var // (extent // parts)).astype(ir.dtype_of(index))
    return bool(ir.analyzer_for(nest).can_prove_equal(index // (size // parts), part_of_axis))
