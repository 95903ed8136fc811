"""The TIRx function around the CUDA: it encodes the tensor maps and launches."""

import tvm
import tvm.tirx.script.builder as T
from tvm import tirx
from tvm.ir import Expr, Var
from tvm.script import tirx as script
from tvm.script.ir_builder import IRBuilder

from tunespace.kit import ir
from tunespace_hopper_wgmma.config import HopperConfig
from tunespace_hopper_wgmma.forms import Form
from tunespace_hopper_wgmma.source import gather_source, gemm_source
from tunespace_hopper_wgmma.tensor_maps import TensorMap, tensor_maps

_GATHER_THREADS = 256
_GATHER_BLOCKS_PER_CORE = 8


def host_function(config: HopperConfig) -> tvm.IRModule:
    form, maps = config.form, tensor_maps(config)
    with IRBuilder() as builder, T.prim_func():
        T.func_name("main")
        # A kernel may then start, and set itself up, while the one before it ends. It waits before it loads.
        T.func_attr({"tirx.kernel_launch_params": ["tirx.use_programtic_dependent_launch"]})
        values = {parameter: _declare(f"p{i}", parameter) for i, parameter in enumerate(form.gemm.parameters)}
        patches = None if form.gathered is None else _gather(form, values[form.gathered.buffer], config)
        encoded = [
            _encode(tensor_map, patches if tensor_map.matrix.buffer is None else values[tensor_map.matrix.buffer])
            for tensor_map in maps.values()
        ]
        output = [] if config.is_staged else [values[form.out.buffer]]
        inputs = [values[tensor.var] for tensor in config.epilogue.inputs]
        with (
            T.launch_thread("clusterCtaIdx.x", config.cluster_size),
            T.launch_thread("blockIdx.x", config.blocks),
            T.launch_thread("threadIdx.x", 128 * (1 + config.warpgroups)),
            T.attr(0, "tirx.launch_bounds_min_blocks_per_sm", 1),  # without it, ptxas ignores setmaxnreg
        ):
            shared = T.alloc_buffer((config.shared_bytes,), "uint8", scope="shared.dyn")
            with T.attr(0, "tirx.dyn_smem_bytes", config.shared_bytes):
                arguments = [shared.data, *map(tirx.address_of, encoded), *output, *inputs]
                T.evaluate(script.cuda.func_call("hopper_gemm", *arguments, source_code=gemm_source(config, maps)))
    return tvm.IRModule({"main": builder.get()})


def _declare(name: str, parameter: Var) -> Expr:
    """Declare a parameter of the launch function: a tensor's address, or a scalar's value."""
    if ir.is_buffer(parameter):
        return T.arg(name, T.buffer(ir.shape_of(parameter), ir.dtype_of(parameter))).data
    return T.arg(name, Var(name, ir.dtype_of(parameter)))


def _gather(form: Form, image: Expr, config: HopperConfig) -> Expr:
    size = form.extents[1] * form.a.row_stride * form.wgmma.element_bytes
    patches = T.alloc_buffer((-(-size // 8),), "uint64").data
    blocks = _GATHER_BLOCKS_PER_CORE * config.target.cores
    with T.launch_thread("blockIdx.x", blocks), T.launch_thread("threadIdx.x", _GATHER_THREADS):
        T.evaluate(script.cuda.func_call("hopper_gather", image, patches, source_code=gather_source(form)))
    return patches


def _encode(tensor_map: TensorMap, address: Expr) -> Var:
    encoded = T.Bind(tirx.tvm_stack_alloca("tensormap", 1), script.handle("tensormap").ty)
    dtype, numbers = tensor_map.encoding()
    rank = len(tensor_map.dimensions)
    wide = [tirx.const(number, "int64") for number in numbers]
    T.evaluate(tirx.call_packed("runtime.cuTensorMapEncodeTiled", encoded, dtype, rank, address, *wide))
    return encoded
