"""The functions that candidates are checked with. No rule has a part in them.

`plain` is the workload with its outer loops run in parallel. `wide` is the same with its sums kept in
float64. Their difference shows how much rounding the workload's own types allow. A `mismatch` function finds
the wrong elements of a tensor on the device, so that large ones never travel. `backwards` breaks ties the other way.
"""

import tvm
import tvm_ffi
from tvm import s_tir, te, tirx
from tvm.ir import Expr, TensorLoad, Var
from tvm.s_tir import Schedule

from tunespace.api import Backend, Binary, Block, Context, Lowered, Target, extent_of, ir, top_blocks
from tunespace.api.block import leading_spatial_loops, schedule_of_copy
from tunespace.workloads import Parameter, Workload

NO_MISMATCH = 2**31 - 1

_FLOAT64_KINDS = ("llvm", "cuda", "rocm", "nvptx")
_GPU_THREADS = 128
_GPU_ROWS = 8


def build_reference(workload: Workload, backend: Backend, target: Target) -> Binary:
    wide = "float64" if target.kind in _FLOAT64_KINDS else "float32"
    functions = {"plain": workload.func, "wide": widen_sums(workload.func, wide)}
    if picks_an_index(workload):
        functions["backwards"] = _backwards(workload.func)
    for parameter in (x for x in workload.parameters if x.shape is not None):
        functions[mismatch_name(parameter)] = _mismatch(parameter, target)
    mod = tvm.IRModule(
        {name: plainly_parallel(func, target).with_attr("global_symbol", name) for name, func in functions.items()}
    )
    return backend.build(Lowered(mod), Context(target))


def mismatch_name(parameter: Parameter) -> str:
    return f"mismatch_{parameter.dtype}_{parameter.elements}"


def picks_an_index(workload: Workload) -> bool:
    """Whether it has a reduction such as argmax, whose result on a tie may depend on the order."""
    reductions = [x for x in ir.blocks_of(workload.func) if x.init is not None]
    return any(len(x.writes) > 1 and not all(ir.is_float(ir.dtype_of(y.source)) for y in x.writes) for x in reductions)


def _backwards(func: tirx.PrimFunc) -> tirx.PrimFunc:
    def reverse(block: s_tir.SBlock) -> s_tir.SBlock:
        axes = {x.var: x.dom.extent - 1 - x.var for x in block.iter_vars if x.iter_type == tirx.IterVar.CommReduce}
        return ir.replace_block(block, body=ir.substitute([block.body], axes)[0]) if len(block.writes) > 1 else block

    return tvm_ffi.structural_map(func, (s_tir.SBlock, reverse))


def scanners(parameter: Parameter, target: Target) -> int:
    """How many parts a comparison has. Each reports its first wrong index."""
    return min(parameter.elements, 1 << 16 if target.is_gpu else 1 << 6)


def widen_sums(func: tirx.PrimFunc, wide: str) -> tirx.PrimFunc:
    """Keep each floating-point sum in a `wide` buffer, and round it once, when it is complete."""
    root = func.body.block
    nests = list(root.body.seq) if isinstance(root.body, tirx.SeqStmt) else [root.body]
    body, buffers = [], list(root.alloc_buffers)
    for nest in nests:
        blocks = ir.blocks_of(nest)
        if len(blocks) != 1 or not _is_whole_float_sum(blocks[0]):
            body.append(nest)
            continue
        narrow = blocks[0].body.buffer
        total = tirx.decl_buffer(narrow.shape, wide, f"{narrow.name}_wide", layout=None)
        buffers.append(total)
        body += [_sum_into(nest, total), _rounded_copy(total, narrow)]
    root = ir.replace_block(root, body=tirx.SeqStmt(body) if len(body) > 1 else body[0], alloc_buffers=buffers)
    return func.with_body(s_tir.SBlockRealize([], True, root))


def _is_whole_float_sum(block: s_tir.SBlock) -> bool:
    store = block.body
    if not isinstance(block.init, tirx.BufferStore) or not isinstance(store, tirx.BufferStore):
        return False
    if not ir.is_float(ir.dtype_of(store.buffer)) or not isinstance(store.value, tirx.Add):
        return False
    extents = {x.var: ir.constant(x.dom.extent) for x in block.iter_vars}
    whole = all(n == 1 or extents.get(i) == n for i, n in zip(store.indices, ir.shape_of(store.buffer), strict=True))
    return whole and isinstance(store.value.a, TensorLoad) and store.value.a.source.same_as(store.buffer)


def _sum_into(nest: tirx.Stmt, total: Var) -> tirx.Stmt:
    wide = ir.dtype_of(total)

    def widened(value: Expr) -> Expr:
        if isinstance(value, tirx.Mul):
            return widened(value.a) * widened(value.b)
        # Through float32, which holds the narrower floats exactly and is the only cast that all of them have.
        narrow = ir.bytes_of(ir.dtype_of(value)) < 4
        return (value.astype("float32") if narrow else value).astype(wide)

    def rewrite(block: s_tir.SBlock) -> s_tir.SBlock:
        at = list(block.body.indices)
        return ir.replace_block(
            block,
            init=tirx.BufferStore(total, widened(block.init.value), at),
            body=tirx.BufferStore(total, tirx.BufferLoad(total, at) + widened(block.body.value.b), at),
            writes=[tirx.BufferRegion(total, block.writes[0].region)],
        )

    return tvm_ffi.structural_map(nest, (s_tir.SBlock, rewrite))


def _rounded_copy(source: Var, result: Var) -> tirx.Stmt:
    loops = [Var(f"i{i}", ir.dtype_of(n)) for i, n in enumerate(source.shape)]
    axes = [
        tirx.IterVar(tvm.ir.Range(n), Var(f"v{i}", ir.dtype_of(n)), tirx.IterVar.DataPar)
        for i, n in enumerate(source.shape)
    ]
    at = [x.var for x in axes]
    point = [tvm.ir.Range.from_min_extent(x, tirx.const(1, ir.dtype_of(x))) for x in at]
    value = tirx.BufferLoad(source, at)
    if ir.bytes_of(ir.dtype_of(result)) < 4:
        value = value.astype("float32")
    store = tirx.BufferStore(result, value.astype(ir.dtype_of(result)), at)
    reads, writes = [tirx.BufferRegion(source, point)], [tirx.BufferRegion(result, point)]
    nest = s_tir.SBlockRealize(loops, True, s_tir.SBlock(axes, reads, writes, f"{source.name}_rounded", store))
    for loop, extent in reversed(list(zip(loops, source.shape, strict=True))):
        nest = tirx.For(loop, tirx.const(0, ir.dtype_of(loop)), extent, tirx.ForKind.SERIAL, nest)
    return nest


def _mismatch(parameter: Parameter, target: Target) -> tirx.PrimFunc:
    """`first[p]` is the least index in part `p` at which `got` is not within tolerance of `want`."""
    size, parts, exact = parameter.elements, scanners(parameter, target), not ir.is_float(parameter.dtype)
    real = "float64" if parameter.dtype == "float64" else "float32"
    got, want = (
        te.placeholder((size,), parameter.dtype, "got"),
        te.placeholder((size,), parameter.dtype, "want"),
    )
    relative, absolute = te.var("relative", real), te.var("absolute", real)
    steps = -(-size // parts)
    step = te.reduce_axis((0, steps), "step")

    def index_if_wrong(part: Var) -> Expr:
        index = tirx.min(step * parts + part if target.is_gpu else part * steps + step, size - 1)
        x, y = got[index].asobject(), want[index].asobject()
        if not exact:
            x, y = x.astype(real), y.astype(real)
            near = tirx.all(tirx.abs(x - y) <= absolute + relative * tirx.abs(y), tirx.isfinite(y))
            right = tirx.any(near, tirx.EQ(x, y), tirx.all(tirx.isnan(x), tirx.isnan(y)))
        else:
            apart = tirx.abs(x.astype("int64") - y.astype("int64")).astype(real)
            right = tirx.any(tirx.EQ(x, y), tirx.all(apart <= absolute, absolute > 0))
        return te.min(tirx.Select(right, NO_MISMATCH, index), axis=step)

    return te.create_prim_func([got, want, relative, absolute, te.compute((parts,), index_if_wrong, "first")])


def plainly_parallel(func: tirx.PrimFunc, target: Target) -> tirx.PrimFunc:
    """Each block's outer loops run side by side, and every sum keeps its order."""
    sch = schedule_of_copy(func)
    for rv in top_blocks(sch):
        block = Block.of(sch, rv)
        if block.is_scheduled:
            continue
        loops = leading_spatial_loops(sch, block)
        whole = bool(block.reduction_loops) and len(loops) == len(block.spatial_loops)
        if target.is_gpu:
            _on_gpu(sch, block, loops, target, share_loads=whole)
        elif loops:
            if whole and len(loops) > 1 and _runs_along_last_axis(block.stmt):
                sch.reorder(*block.reduction_loops, loops.pop())  # or each term would miss the cache
            sch.parallel(sch.fuse(*loops))
    return sch.mod["main"]


def _on_gpu(
    sch: Schedule, block: Block, loops: list[s_tir.schedule.LoopRV], target: Target, *, share_loads: bool
) -> None:
    """A thread for each element; in a large reduction, for a few rows' elements, which share their loads."""
    loops = loops or [sch.add_unit_loop(block.loops[0] if block.loops else block.rv)]
    if share_loads and len(loops) > 1 and extent_of(sch, *block.loops) > 1 << 28:
        loops[-2], rows = sch.split(loops[-2], [None, _GPU_ROWS])
        sch.reorder(loops[-1], *block.reduction_loops, rows)
        sch.unroll(rows)
    grid, thread = sch.split(sch.fuse(*loops), [None, min(_GPU_THREADS, target.max_threads)])
    sch.bind(grid, "blockIdx.x")
    sch.bind(thread, "threadIdx.x")


def _runs_along_last_axis(block: s_tir.SBlock) -> bool:
    spatial = [x.var for x in block.iter_vars if x.iter_type == tirx.IterVar.DataPar]
    return all(spatial[-1] not in ir.variables(list(x.indices[:-1])) for x in ir.loads(block.body))
