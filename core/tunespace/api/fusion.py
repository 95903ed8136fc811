"""Recognise a whole function as one contraction with an elementwise epilogue. Kernel rules start from this."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import tvm
import tvm.tirx.script.builder as T
import tvm_ffi
from tvm import s_tir, tirx
from tvm.ir import Call, Expr, TensorLoad, Var
from tvm.s_tir import Schedule, ScheduleError
from tvm.s_tir.schedule.analysis import is_output_block

from tunespace.api import ir
from tunespace.api.block import Block, is_elementwise, top_blocks
from tunespace.api.components import Declined
from tunespace.api.contraction import Axis, Contraction, Operand, find_contraction


@dataclass(frozen=True, eq=False)
class FusedContraction:
    """`output = epilogue(total)`, where `total` is the contraction's sum. All are in terms of its axes.

    The operands and the output are parameters of the function: whatever stood between has been folded in.
    """

    contraction: Contraction
    """Its `c` is the function's output."""
    total: Var
    """Stands for the finished sum in `epilogue`, and has the type that the function sums in."""
    epilogue: Expr
    padded: tuple[Var, ...]
    """The operands that are read beyond their bounds, where they are proven to count as zero."""

    def strides(self, operand: Operand) -> tuple[dict[Axis, int], int] | Declined:
        """How many elements apart consecutive values of each axis lie, and the offset of the first."""
        return self.coefficients(ir.flat_index(operand.buffer, list(operand.indices))) or Declined(
            f"{operand.buffer.name} is not indexed linearly"
        )

    def coefficients(self, index: Expr) -> tuple[dict[Axis, int], int] | None:
        """The factor of each axis in an index, and its constant term; None if it is not linear."""
        axes = self.contraction.axes
        terms = [ir.constant(x) for x in tvm.sym.detect_linear_equation(index, [x.var for x in axes])]
        if len(terms) != len(axes) + 1 or None in terms:
            return None
        *factors, offset = (x or 0 for x in terms)
        return dict(zip(axes, factors, strict=True)), offset

    def write(self, at: Mapping[Var, Expr], axis: Axis, lanes: int, total: Callable[[Expr], Expr]) -> None:
        """In TVM's IR builder: finish and store a vector of the output along `axis`. `total` gives a lane's sum."""
        output = self.contraction.c
        results = T.alloc_buffer((lanes,), output.dtype, scope="local")
        with T.unroll(lanes) as lane:
            values = {**at, axis.var: at[axis.var] + lane, self.total: total(lane)}
            T.buffer_store(results, ir.substitute_cast([self.epilogue], values)[0], [lane])
        *outer, last = ir.substitute_cast(list(output.indices), at)
        with T.vectorized(lanes) as lane:
            T.buffer_store(output.buffer, tirx.BufferLoad(results, [lane]), [*outer, last + lane])


def find_fused_contraction(func: tirx.PrimFunc) -> FusedContraction | Declined:
    blocks = inlined_blocks(func)
    if isinstance(blocks, Declined):
        return blocks
    if (count := sum(not is_elementwise(x) for x in blocks)) != 1:
        return Declined(f"has {count} reductions; needs exactly one")
    main, *last = blocks
    stripped = _without_padding(main)
    if isinstance(stripped, Declined):
        return stripped
    block, padded = stripped
    con = find_contraction(block)
    if isinstance(con, Declined):
        return Declined(f"block {main.name_hint} {con.reason}")
    if main.init is None:
        return Declined(f"block {main.name_hint} adds to its output's earlier values")
    total = Var("total", con.c.dtype)
    finished = _epilogue(last[0], con.c, total) if last else (con.c, total)
    if isinstance(finished, Declined):
        return finished
    output, epilogue = finished
    read = [con.a.buffer, con.b.buffer, *(x.source for x in ir.loads(epilogue))]
    if any(x not in func.params or x.same_as(output.buffer) for x in read):
        return Declined("it reads its own output, or a buffer that nothing fills")
    if any(x.strides or ir.constant(x.elem_offset) != 0 for x in (*read, output.buffer)):
        return Declined("a tensor has explicit strides or an offset")

    units = {x.var: tirx.const(0, ir.dtype_of(x.var)) for x in main.iter_vars if ir.constant(x.dom.extent) == 1}
    a, b, c = (Operand(x.buffer, tuple(ir.substitute(list(x.indices), units))) for x in (con.a, con.b, output))
    batch, m, n = (tuple(sorted(x, key=c.position)) for x in (con.batch, con.m, con.n))
    return FusedContraction(Contraction(a, b, c, batch, m, n, con.k), total, ir.substitute(epilogue, units), padded)


def inlined_blocks(func: tirx.PrimFunc) -> list[s_tir.SBlock] | Declined:
    """The reductions, and the block that writes the one output, with every other block inlined into them."""
    sch = Schedule(func)
    blocks = [Block.of(sch, x) for x in top_blocks(sch)]
    for block in blocks:
        if not _covers_its_axes(sch, block):
            return Declined(f"block {block.name} does not run once for each point of its axes")
    if sum(is_output_block(sch, x.rv) for x in blocks) != 1 or not is_output_block(sch, blocks[-1].rv):
        return Declined("has more than one output")
    for block in blocks[:-1]:
        if block.is_elementwise:
            try:
                sch.compute_inline(block.rv)
            except ScheduleError:
                return Declined(f"block {block.name} cannot be folded into its readers")
    if ir.find_all(sch.mod["main"].body, tirx.IfThenElse, tirx.Evaluate, tirx.While):
        return Declined("has statements outside its stores")
    return [sch.get(x) for x in top_blocks(sch)]


def _covers_its_axes(sch: Schedule, block: Block) -> bool:
    nest = sch.get(block.loops[0]) if block.loops else None
    realizes = [] if nest is None else ir.find_all(nest, s_tir.SBlockRealize)
    if len(realizes) != 1 or ir.constant(realizes[0].predicate) != 1:
        return False
    loops = {x.loop_var: x for x in map(sch.get, block.loops)}
    for iterator, value in zip(block.stmt.iter_vars, realizes[0].iter_values, strict=True):
        loop, extent = loops.pop(value, None), ir.constant(iterator.dom.extent)
        if loop is None and (extent, ir.constant(value)) == (1, 0):
            continue
        if loop is None or extent is None or (ir.constant(loop.min), ir.constant(loop.extent)) != (0, extent):
            return False
    return all(ir.constant(x.extent) == 1 for x in loops.values())


def _without_padding(block: s_tir.SBlock) -> tuple[s_tir.SBlock, tuple[Var, ...]] | Declined:
    """Replace `x[i] if i is inside x else 0` by `x[i]`."""
    padded: list[Var] = []
    unproven: list[Var] = []

    def strip(call: Call) -> Expr:
        if not ir.is_branch(call) or not isinstance(call.args[1], TensorLoad):
            return call
        condition, load, fill = call.args
        is_zero = isinstance(fill, tirx.IntImm | tirx.FloatImm) and fill.value == 0
        (padded if is_zero and _means_in_bounds(condition, load, block) else unproven).append(load.source)
        return load

    body = tvm_ffi.structural_map(block.body, (Call, strip))
    if unproven:
        return Declined(f"cannot prove that the condition on {unproven[0].name} is padding with zeros at its edges")
    return ir.replace_block(block, body=body), tuple(padded)


def _means_in_bounds(condition: Expr, load: TensorLoad, block: s_tir.SBlock) -> bool:
    analyzer = tvm.sym.Analyzer()
    for iterator in block.iter_vars:
        analyzer.bind(iterator.var, iterator.dom)
    bounds = [x for i, n in zip(load.indices, load.source.shape, strict=True) for x in (i >= 0, i < n)]

    def conjuncts(value: Expr) -> list[Expr]:
        return conjuncts(value.a) + conjuncts(value.b) if isinstance(value, tirx.And) else [value]

    def follows(claim: Expr, facts: list[Expr]) -> bool:
        return analyzer.can_prove(claim) or any(_implies(analyzer, x, claim) for x in facts)

    stated = conjuncts(condition)
    return all(follows(x, stated) for x in bounds) and all(follows(x, bounds) for x in stated)


def _implies(analyzer: tvm.sym.Analyzer, fact: Expr, claim: Expr) -> bool:
    """For two inequalities: the claim has at least the fact's slack."""

    def slack(value: Expr) -> Expr | None:
        if isinstance(value, tirx.LE | tirx.LT):
            return value.b - value.a - isinstance(value, tirx.LT) * 1
        return value.a - value.b - isinstance(value, tirx.GT) * 1 if isinstance(value, tirx.GE | tirx.GT) else None

    known, wanted = slack(fact), slack(claim)
    return known is not None and wanted is not None and analyzer.can_prove(wanted - known >= 0)


def _epilogue(block: s_tir.SBlock, sums: Operand, total: Var) -> tuple[Operand, Expr] | Declined:
    """The last block's store, with its axes renamed to the contraction's."""
    store = block.body
    reads = [x for x in ir.loads(store.value) if x.source.same_as(sums.buffer)]
    if not reads or not all(tvm_ffi.structural_equal(x.indices, reads[0].indices) for x in reads):
        return Declined(f"block {block.name_hint} reads other sums than its own element's")
    extents = {x.var: int(x.dom.extent) for x in block.iter_vars}
    renamed = {x: tirx.const(0, ir.dtype_of(x)) for x, extent in extents.items() if extent == 1}
    for index, axis, size in zip(reads[0].indices, sums.indices, ir.shape_of(sums.buffer), strict=True):
        if size > 1 and (extents.get(index) != size or index in renamed):
            return Declined(f"block {block.name_hint} reshapes or slices the sums")
        if size > 1:
            renamed[index] = axis.astype(ir.dtype_of(index))
    if len(renamed) != len(extents):
        return Declined(f"block {block.name_hint} broadcasts the sums")
    value = tvm_ffi.structural_map(store.value, (TensorLoad, lambda x: total if x.source.same_as(sums.buffer) else x))
    return Operand(store.buffer, tuple(ir.substitute(list(store.indices), renamed))), ir.substitute(value, renamed)
