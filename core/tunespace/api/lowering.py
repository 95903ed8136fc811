"""TVM's lowering and code generation, with the work-arounds that its passes need. `Backend.generate` runs this."""

import tvm
import tvm_ffi
from tvm import tirx
from tvm.ir import TensorLoad, Var

from tunespace.api.index_products import with_index_products_hidden
from tunespace.api.kernel_rule import Lowered
from tunespace.rewriting import rewritten

KEEPS_BUFFERS_WHOLE = "tunespace.keeps_buffers_whole"
"""The attribute by which the core marks a function whose intermediate tensors need not be shrunk."""

TAKES_SIZES = "tunespace.takes_sizes"
"""The attribute by which the core marks a kernel that serves a range of sizes, and takes them as arguments."""


def lower_and_generate(lowered: Lowered, target: tvm.target.Target) -> tvm.runtime.Module:
    mod = with_index_products_hidden(lowered.mod)
    mod = _with_booleans_one_by_one(mod) if "gpu" in target.keys else mod
    skipped = ["s_tir.ThreadSync"] if lowered.has_own_barriers else []
    keeps_buffers_whole = all(func.attrs.get(KEEPS_BUFFERS_WHOLE) for func in mod.functions.values())
    # TVM's analysis of divisions by sizes can take minutes, or give a shape that does not compile.
    if keeps_buffers_whole or (_takes_sizes(mod) and "gpu" not in target.keys):
        skipped.append("s_tir.CompactBufferAllocation")
    with tvm.transform.PassContext(config=_pass_options(mod, "gpu" in target.keys), disabled_pass=skipped), target:
        return tvm.tirx.build(mod, target, pipeline=lowered.pipeline)


def _with_booleans_one_by_one(mod: tvm.IRModule) -> tvm.IRModule:
    """Unroll each vectorised loop that loads or stores booleans.

    A boolean takes one byte in memory, but TVM's code for a GPU moves two for each lane of a vector.
    """

    def unroll(loop: tirx.For) -> tirx.For:
        if loop.kind != tirx.ForKind.VECTORIZED:
            return loop
        buffers: list[Var] = []
        loads = (TensorLoad, lambda load: buffers.append(load.source))
        tvm_ffi.structural_walk(loop.body, [loads, (tirx.BufferStore, lambda store: buffers.append(store.buffer))])
        if all(buffer.dtype != "bool" for buffer in buffers):
            return loop
        return tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.UNROLLED, loop.body)

    return rewritten(mod, (tirx.For, unroll))


def _takes_sizes(mod: tvm.IRModule) -> bool:
    return any(func.attrs.get(TAKES_SIZES) for func in mod.functions.values())


def _pass_options(mod: tvm.IRModule, is_gpu: bool) -> dict[str, bool]:
    """The options that TVM's lowering needs for `mod`."""
    loops: list[tvm.tirx.For] = []
    blocks: list[tvm.s_tir.SBlock] = []
    calls: list[tvm.ir.Call] = []
    tvm_ffi.structural_walk(
        mod, [(tirx.For, loops.append), (tvm.s_tir.SBlock, blocks.append), (tvm.ir.Call, calls.append)]
    )
    pipelined = any("software_pipeline_async_stages" in loop.annotations for loop in loops)
    # An early pass lets shared buffers of different types share storage, and a later one refuses a pointer
    # into the result ("tvm_access_ptr element type must match"). merge_static_smem stops the first. It is
    # not on always, because cross-thread reductions do not build with it.
    views = [view.buffer for block in blocks for view in block.match_buffers]
    mixed = len({str(view.dtype) for view in views if view.scope().startswith("shared")}) > 1
    # The same happens to the global buffers that an intrinsic or an external function gets a pointer into.
    pointers = (call for call in calls if getattr(call.op, "name", "").endswith("tvm_access_ptr"))
    buffers = [data.args[0] for call in pointers if isinstance(data := call.args[1], tvm.ir.Call) and data.args]
    mixed |= any(isinstance(buffer, Var) and buffer.scope() == "global" for buffer in buffers) and not is_gpu
    # TVM would compute a repeated `size * 64` on the host. The device's code then cannot tell that a vector is aligned.
    has_sizes = is_gpu and _takes_sizes(mod)
    return {"tirx.use_async_copy": pipelined, "tirx.merge_static_smem": mixed, "tirx.disable_cse_tir": has_sizes}
