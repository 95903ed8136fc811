"""A launch in a layout as a CUDA function, and the TIRx function that launches several in turn."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import tvm
import tvm.tirx.script.builder as T
from tvm.ir import Var
from tvm.script.ir_builder import IRBuilder

from tunespace.api import Target
from tunespace.kit import cuda
from tunespace.kit.launching import cuda_launch, cuda_main
from tunespace.kit.run_time_sizes import largest
from tunespace.kit.streaming.algebra.nodes import in_order
from tunespace.kit.streaming.algebra.values import Tensor
from tunespace.kit.streaming.layouts.accesses import VECTOR_BYTES
from tunespace.kit.streaming.layouts.geometry import Geometry
from tunespace.kit.streaming.planning.stages import parameter_name
from tunespace.kit.streaming.writing.operations import type_name
from tunespace.kit.streaming.writing.passes import PassWriter

_FILES = [Path(__file__).with_name("cuda") / f"{name}.cuh" for name in ("instructions", "vectors", "teams")]
_PARTS = [cuda.HELPERS, cuda.WAITING, *(each.read_text(encoding="utf-8") for each in _FILES)]
_HELPERS = "\n".join(["#define DEVICE __device__ __forceinline__", *_PARTS])
_ROUNDED_PAIRS = {"float16": "__floats2half2_rn", "bfloat16": "__floats2bfloat162_rn"}


@dataclass(frozen=True)
class Kernel:
    name: str
    source: str
    """Defines the device function `name`. It takes the block's shared memory, the tensors, and the scalars."""
    tensors: list[Tensor]
    scalars: list[str]
    blocks: int
    threads: int
    cluster: int
    shared_bytes: int


def kernel_of(geometry: Geometry, name: str) -> Kernel:
    launch, layout, writer = geometry.launch, geometry.layout, PassWriter(geometry)
    prelude = len(writer.code.lines)  # these lines find the thread's place, and need not wait for earlier kernels
    writer.write()
    nodes, results = in_order(launch.expressions), {fold.result for fold in launch.folds}
    scalars = [node for node in nodes if node.operation == "variable" and node not in (*results, *launch.axes)]
    parameters = [
        "void* block_memory",
        *(f"void* {tensor.name}_address" for tensor in launch.tensors),
        *(f"{type_name(node.dtype)} {node.detail}" for node in scalars),
    ]
    dtypes = sorted(cuda.HEADERS.keys() & {*(node.dtype for node in nodes), *(each.dtype for each in launch.tensors)})
    lines = [
        *(f"#include <{header}>" for header in ("stdint.h", *(cuda.HEADERS[dtype] for dtype in dtypes))),
        _once("helpers", _HELPERS),
        *(_once(dtype, _rounded_pair(dtype)) for dtype in dtypes if dtype in _ROUNDED_PAIRS),
        f"DEVICE void {name}({', '.join(parameters)}) {{",
        "  char* const shared = static_cast<char*>(block_memory);",
        "  const int thread = threadIdx.x, block = blockIdx.x;",
        *["  announce_start_to_cluster();"] * (layout.cluster > 1 and bool(launch.folds)),
        "  admit_later_kernels();",
        *writer.code.lines[:prelude],
        "  await_earlier_kernels();",
        *(
            f"  auto* const {each.name} = after_the_wait(static_cast<{type_name(each.dtype)}*>({each.name}_address));"
            for each in launch.tensors
        ),
        *writer.code.lines[prelude:],
        "}\n",
    ]
    sizes = geometry.blocks, layout.threads, layout.cluster, writer.shared_bytes
    return Kernel(name, "\n".join(lines), launch.tensors, [node.detail for node in scalars], *sizes)


def _once(name: str, text: str) -> str:
    """TVM joins the sources of a function's kernels, which must not define anything twice."""
    flag = f"TUNESPACE_STREAMING_{name.upper()}"
    return f"#ifndef {flag}\n#define {flag}\n{text}\n#endif"


def _rounded_pair(dtype: str) -> str:
    body = f"return with_bits_of<uint32_t>({_ROUNDED_PAIRS[dtype]}(low, high));"
    return f"template <> DEVICE uint32_t rounded_pair<{type_name(dtype)}>(float low, float high) {{ {body} }}"


def host_function(parameters: Sequence[Var], kernels: Sequence[Kernel], target: Target) -> tvm.IRModule:
    with IRBuilder() as builder, cuda_main(parameters, target) as arguments:
        values = {parameter_name(position): value for position, value in enumerate(arguments.values())}
        for tensor in (tensor for kernel in kernels for tensor in kernel.tensors):
            if tensor.name not in values:
                # TVM would put a small array on the host's stack.
                words = max(largest(tensor.size) * tensor.element_bytes // 8 + 1, 256)
                values[tensor.name] = T.alloc_buffer((words,), "uint64").data
        for kernel in kernels:
            cuda_launch(
                kernel.name,
                kernel.source,
                [values[name] for name in (*(tensor.name for tensor in kernel.tensors), *kernel.scalars)],
                blocks=kernel.blocks,
                threads=kernel.threads,
                cluster=kernel.cluster if kernel.cluster > 1 else None,
                shared_bytes=max(kernel.shared_bytes, VECTOR_BYTES),
            )
    return tvm.IRModule({"main": builder.get()})
