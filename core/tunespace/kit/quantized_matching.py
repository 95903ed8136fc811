"""Recognise a whole function as a `QuantizedGemm`, from what it computes."""

from collections.abc import Mapping, Sequence
from math import prod

import tvm_ffi
from tvm import s_tir, tirx
from tvm.ir import Expr, TensorLoad, Var

from tunespace.api import Declined
from tunespace.kit import ir
from tunespace.kit.axes import Axis, coordinates, size_of, with_simple_divisions
from tunespace.kit.blocks import inlined_blocks
from tunespace.kit.codes import NOT_CODED, read_weight
from tunespace.kit.contraction import Operand, factors_of
from tunespace.kit.gemm_matching import read_epilogue
from tunespace.kit.quantized import QuantizedGemm, RowSum
from tunespace.kit.run_time_sizes import largest

_MOST_POINTS = 2**31 - 1  # of a matrix, so that int32 can index it


def find_quantized_gemm(
    func: tirx.PrimFunc, *, prologues: bool = False, plain_weights: bool = False
) -> QuantizedGemm | Declined:
    """Describe `func` as one product with a weight that is decoded from codes of 4 or 8 bits, or say why it is none.

    With `prologues` the activations may be computed, also from sums along their rows, as a norm's are. Without it
    they are a tensor's own elements. `plain_weights` also admits a weight of floats that lie in order.
    """
    if not plain_weights and all(ir.is_float(ir.dtype_of(parameter)) for parameter in func.params):
        return NOT_CODED
    if isinstance(blocks := inlined_blocks(func), Declined):
        return blocks
    if not (sums := [block for block in blocks if ir.reduced_axes(block)]) or len(blocks) > len(sums) + 1:
        return Declined("is no product with an epilogue")
    *statistics, main = sums
    if isinstance(factors := _factors(main), Declined):
        return Declined(f"block {main.name_hint} {factors.reason}")
    if isinstance(roles := _roles(main, *factors), Declined):
        return roles
    row, column, depth = (
        Axis(Var(name, "int32"), size_of(own)) for name, own in zip(("row", "column", "depth"), roles, strict=True)
    )
    m, n, k = (largest(axis.extent) for axis in (row, column, depth))
    if max(m * n, m * k, n * k) > _MOST_POINTS:
        return Declined(f"a matrix has more than {_MOST_POINTS} elements")
    at = {axis.var: tirx.const(0, "int32") for axis in main.iter_vars}
    for own, axis in zip(roles, (row, column, depth), strict=True):
        at |= coordinates(own, axis.var)

    def folded(value: Expr) -> Expr:
        return with_simple_divisions(ir.substitute_cast([value], at)[0], (row, column, depth))

    sums_at, total = Operand(main.body.buffer, tuple(main.body.indices)), Var("total", ir.dtype_of(main.body.buffer))
    finished = (sums_at, total) if blocks[-1].same_as(main) else read_epilogue(blocks[-1], sums_at, total)
    if isinstance(finished, Declined):
        return finished
    output, epilogue = Operand(finished[0].buffer, tuple(map(folded, finished[0].indices))), folded(finished[1])
    if isinstance(left := _with_row_sums(folded(factors[0]), statistics, depth), Declined):
        return left
    activation, row_sums = left
    if not prologues and (row_sums or not isinstance(activation, TensorLoad)):
        return Declined("it computes its activations before multiplying")
    others, right = [activation, epilogue, *(each.term for each in row_sums)], folded(factors[1])
    read = [load.source for load in ir.loads([right, *others])]
    if any(buffer not in func.params or buffer.same_as(output.buffer) for buffer in read):
        return Declined("it reads its own output, or a buffer that nothing fills")
    if any(buffer.strides or ir.constant(buffer.elem_offset) != 0 for buffer in (*read, output.buffer)):
        return Declined("a tensor has explicit strides or an offset")
    if isinstance(weight := read_weight(func, right, column, depth, others), Declined):
        return weight
    if weight.is_plain and not plain_weights:
        return NOT_CODED
    return QuantizedGemm(tuple(func.params), row, column, depth, activation, row_sums, weight, total, epilogue, output)


def _factors(block: s_tir.SBlock) -> tuple[Expr, Expr] | Declined:
    """The activation and the weight, each in the narrowest float that the function has it in."""
    if isinstance(refusal := factors_of(block), Declined):
        return refusal
    if block.init is None or not ir.is_float(ir.dtype_of(block.body.buffer)):
        return Declined("is no sum of floats from zero")
    (term,) = (side for side in (block.body.value.a, block.body.value.b) if isinstance(side, tirx.Mul))

    def weightiness(factor: Expr) -> tuple[bool, int]:
        """Whether the factor's largest tensor holds integers, and how many elements the factor has."""
        tensors, variables = [load.source for load in ir.loads([factor])], set(ir.variables([factor]))
        main = max(tensors, key=lambda tensor: largest(prod(ir.shape_of(tensor))), default=None)
        extents = (largest(ir.integer(axis.dom.extent)) for axis in block.iter_vars if axis.var in variables)
        return main is not None and not ir.is_float(ir.dtype_of(main)), prod(extents)

    activation, weight = sorted(map(ir.without_widening, (term.a, term.b)), key=weightiness)
    return activation, weight


def _roles(block: s_tir.SBlock, activation: Expr, weight: Expr) -> list[list[Axis]] | Declined:
    """The block's axes that make up the rows, the columns and the depth."""
    rows, columns, depth = roles = [list[Axis](), list[Axis](), list[Axis]()]
    left, right = set(ir.variables([activation])), set(ir.variables([weight]))
    for iterator in block.iter_vars:
        if (axis := Axis(iterator.var, ir.integer(iterator.dom.extent))).extent == 1:
            continue
        is_summed = iterator.iter_type == tirx.IterVar.CommReduce
        if not is_summed and axis.var in left and axis.var in right:
            return Declined("has a batch of weights")
        if not is_summed and not any(axis.var.same_as(index) for index in block.body.indices):
            return Declined(f"axis {axis.var.name} is none of M, N and K")
        (depth if is_summed else columns if axis.var in right else rows).append(axis)
    return roles


def _with_row_sums(
    activation: Expr, blocks: Sequence[s_tir.SBlock], depth: Axis
) -> tuple[Expr, tuple[RowSum, ...]] | Declined:
    """The activation with a variable for each result of the earlier reductions, and the sums that these stand for."""
    writers = {block.writes[0].source: block for block in blocks}
    found: list[tuple[TensorLoad, RowSum]] = []

    def total_for(load: TensorLoad) -> Expr:
        if (block := writers.get(load.source)) is None:
            return load
        for earlier, row_sum in found:
            if tvm_ffi.structural_equal(earlier, load):
                return row_sum.total
        if depth.var in ir.variables(list(load.indices)) or (at := _point_of_sum(block, load, depth)) is None:
            return load
        term = replaced(ir.substitute_cast([block.body.value.b], at)[0])
        found.append((load, RowSum(Var(f"sum{len(found)}", "float32"), term)))
        return found[-1][1].total

    def replaced(value: Expr) -> Expr:
        return tvm_ffi.structural_map([value], (TensorLoad, total_for))[0]

    activation, row_sums = replaced(activation), tuple(row_sum for _, row_sum in found)
    if any(load.source in writers for load in ir.loads([activation, *(each.term for each in row_sums)])):
        return Declined("its activations need a reduction that is no float32 sum along a whole row")
    return activation, row_sums


def _point_of_sum(block: s_tir.SBlock, load: TensorLoad, depth: Axis) -> Mapping[Var, Expr] | None:
    """The values of a block's axes for the result that `load` reads, if the block sums `depth.extent` floats."""
    store, summed = block.body, [Axis(axis.var, ir.integer(axis.dom.extent)) for axis in ir.reduced_axes(block)]
    if not isinstance(store, tirx.BufferStore) or not isinstance(store.value, tirx.Add):
        return None
    is_sum = tvm_ffi.structural_equal(store.value.a, tirx.BufferLoad(store.buffer, store.indices))
    is_sum &= ir.is_zero(getattr(block.init, "value", None)) and store.buffer not in ir.find_all(store.value.b, Var)
    if not is_sum or ir.dtype_of(store.buffer) != "float32" or size_of(summed) != depth.extent:
        return None
    if not all(isinstance(index, Var) or ir.is_zero(index) for index in store.indices):
        return None
    at = {axis.var: tirx.const(0, "int32") for axis in block.iter_vars} | coordinates(summed, depth.var)
    return at | {own: index for own, index in zip(store.indices, load.indices, strict=True) if isinstance(own, Var)}
