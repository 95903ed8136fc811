"""The TIRx function around the CUDA: it allocates the workspaces, encodes the tensor maps and launches."""

import tvm
import tvm.tirx.script.builder as T
from tvm import tirx
from tvm.ir import Expr, Var
from tvm.script.ir_builder import IRBuilder

from tunespace.api import Lowered
from tunespace.kit import cuda_launch, cuda_main, encode_tensor_map, ir, largest
from tunespace_hopper_wgmma import packing
from tunespace_hopper_wgmma.arrays import Packing, ceil_div
from tunespace_hopper_wgmma.shape import PIECE_BYTES, KernelShape
from tunespace_hopper_wgmma.source import gemm_source, packing_source, totals_source
from tunespace_hopper_wgmma.tensor_maps import TensorMap, tensor_maps

_TOTALS_WARPS = 4

Addresses = dict[Var | Packing, Expr]


def lowered(config: KernelShape) -> Lowered:
    form, maps = config.form, tensor_maps(config)
    gemm, preparations = form.product.gemm, form.preparations
    prepared = {preparation.position: copy for copy, preparation in preparations.items()}
    sources = [prepared.get(position, parameter) for position, parameter in enumerate(gemm.parameters)]
    parameters = [preparations[each].buffer if isinstance(each, Packing) else each for each in sources]
    with IRBuilder() as builder, cuda_main(parameters, config.target) as arguments:
        values: Addresses = dict(zip(sources, arguments.values(), strict=True))
        if form.packings:
            _pack(form.packings, values)
        encoded = [_encode(tensor_map, values) for tensor_map in maps.values()]
        out, inputs = values[gemm.c.buffer], [values[tensor.var] for tensor in config.epilogue.inputs]
        if config.splits_across_card:
            partial_sums = _workspace(config.shares * config.pieces * PIECE_BYTES)
            _multiply(config, gemm_source(config, maps), [*encoded, partial_sums, *inputs])
            blocks, source = ceil_div(config.pieces, _TOTALS_WARPS), totals_source(config)
            cuda_launch(
                "hopper_totals", source, [partial_sums, out, *inputs], blocks=blocks, threads=32 * _TOTALS_WARPS
            )
        else:
            _multiply(config, gemm_source(config, maps), [*encoded, *([] if config.is_staged else [out]), *inputs])
    return Lowered(tvm.IRModule({"main": builder.get()}), pipeline="tirx", preparations=tuple(preparations.values()))


def _workspace(size: int) -> Expr:
    return T.alloc_buffer((ceil_div(largest(size), 8),), "uint64").data


def _pack(copies: list[Packing], values: Addresses) -> None:
    """Allocate the copies, add their addresses to `values`, and fill them all in one launch."""
    jobs = [packing.PackingJob(copy) for copy in reversed(copies)]  # the weights are small, and slow to gather
    values |= {copy: _workspace(copy.size * copy.original.element_bytes) for copy in copies}
    arguments = [values[source] for job in jobs for source in (job.packing.original.source, job.packing)]
    blocks = sum(job.blocks for job in jobs)
    cuda_launch("hopper_pack", packing_source(jobs), arguments, blocks=blocks, threads=packing.THREADS)


def _multiply(config: KernelShape, source: str, arguments: list[Expr]) -> None:
    cuda_launch(
        "hopper_gemm",
        source,
        arguments,
        blocks=config.blocks,
        threads=128 * (1 + config.warpgroups),
        cluster=config.cluster_size,
        shared_bytes=config.shared_bytes,
        resident=1,
    )


def _encode(tensor_map: TensorMap, values: Addresses) -> Expr:
    array, start = tensor_map.spans.array, tensor_map.spans.start
    address = values[array.source]
    if start:
        address = tirx.handle_add_byte_offset(address, ir.expression_of(start * array.element_bytes, "int64"))
    dtype, numbers = tensor_map.encoding()
    return encode_tensor_map(address, dtype, len(tensor_map.sides), numbers)
