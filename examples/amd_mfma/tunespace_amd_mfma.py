"""AMD's matrix cores (gfx942) from one intrinsic group. Compiled to assembly only: it has never been run.

pip install ./examples/amd_mfma
tunespace check dense:1024x1024x1024:f16 --target amd/instinct-mi300x --only amd_mfma
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import tvm
import tvm.tirx.script.builder as T
from tvm import tirx
from tvm.ir import Expr, Var

from tunespace import api, kit

TUNESPACE_API = 1

# Each of a wavefront's 64 lanes keeps four elements of a 16x16 fragment, at the start of its own copy.
OPERAND = kit.Fragment("local", "float16", (16, 16))
RESULT = kit.Fragment("local", "float32", (16, 16))


def _place(element: int, *, along_rows: bool) -> list[Expr]:
    """Lane l has elements 4 * (l / 16) to the next three, of row or column l % 16."""
    lane = tirx.call_llvm_pure_intrin("int32", "llvm.amdgcn.workitem.id.x")
    line, position = lane % 16, lane // 16 * 4 + element
    return [line, position] if along_rows else [position, line]


def _needs_gfx942(target: api.Target) -> bool | api.Declined:
    return target.attributes.get("mcpu") == "gfx942" or api.Declined("needs an AMD gfx942")


@dataclass(frozen=True)
class Mfma(api.IntrinGroup):
    """v_mfma_f32_16x16x16_f16, with B transposed or not."""

    name: str = "mfma-f16-f32-16x16x16"

    def serves(self, target: api.Target) -> bool | api.Declined:
        return _needs_gfx942(target)

    def intrinsics(self, read_scope: str, write_scope: str) -> Sequence[api.Intrinsics]:
        four = [0, tirx.Ramp(0, 1, 4)]

        def zero(c: Var) -> None:
            T.buffer_store(c, tirx.Broadcast(tirx.const(0, "float32"), 4), four)

        def load(*, along_rows: bool) -> tvm.s_tir.TensorIntrin:
            def emit(tile: Var, fragment: Var) -> None:
                for i in range(4):
                    T.buffer_store(fragment, tile[tuple(_place(i, along_rows=along_rows))], [0, i])

            return kit.copy_intrinsic(replace(OPERAND, scope=read_scope), OPERAND, emit)

        def multiply(a: Var, b: Var, c: Var) -> None:
            arguments = [buffer[tuple(four)] for buffer in (a, b, c)] + [
                tirx.const(0, "int32")
            ] * 3  # no lane broadcasts
            T.buffer_store(
                c, tirx.call_llvm_pure_intrin("float32x4", "llvm.amdgcn.mfma.f32.16x16x16f16", *arguments), four
            )

        def store(c: Var, tile: Var) -> None:
            for i in range(4):
                T.buffer_store(tile, c[0, i], _place(i, along_rows=False))

        return [
            api.Intrinsics(
                compute=kit.matmul_intrinsic(OPERAND, OPERAND, RESULT, multiply, b_transposed=transposed),
                init=kit.fill_intrinsic(RESULT, zero),
                load_a=load(along_rows=True),
                load_b=load(along_rows=transposed),
                store=kit.copy_intrinsic(RESULT, replace(RESULT, scope=write_scope), store),
            )
            for transposed in (False, True)
        ]


@dataclass(frozen=True)
class AmdAssembly(api.Backend):
    """Stops at assembly, which needs no ROCm. Remove it where TVM has its ROCm runtime."""

    name: str = "amd-assembly"

    def serves(self, target: api.Target) -> bool | api.Declined:
        return _needs_gfx942(target)

    def linker(self, target: api.Target) -> str | api.Declined:
        return api.Declined("it stops at assembly")

    def build(self, lowered: api.Lowered, context: api.Context) -> api.Binary:
        tvm.register_global_func("tvm_callback_rocm_bitcode_path", list, override=True)
        tvm.register_global_func("tvm_callback_rocm_link", lambda code: code, override=True)
        module = self.generate(lowered, context.target.tvm)
        return replace(self.package(module, context.target), source=module.imports[0].inspect_source("asm"))


@api.hookimpl
def tunespace_intrin_groups() -> list[api.IntrinGroup]:
    return [Mfma()]


@api.hookimpl
def tunespace_rules() -> list[api.Rule]:
    return [kit.WarpTensorization("mfma-tiling", warps=(1, 2), fragments=(1, 2))]


@api.hookimpl
def tunespace_targets() -> list[api.NamedTarget]:
    attributes = {"kind": "rocm", "mcpu": "gfx942", "max_threads_per_block": 1024, "multiprocessors": 304}
    return [api.NamedTarget("amd/instinct-mi300x", attributes)]


@api.hookimpl
def tunespace_backends() -> list[api.Backend]:
    return [AmdAssembly()]
