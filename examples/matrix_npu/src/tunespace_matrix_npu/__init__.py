"""A matrix accelerator with a scratchpad and DMA, beside a small control core. `model.c` simulates both.

The plugin has four parts: the named target, the instruction, the back end that runs the model, and the shared rule.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import tvm
from tvm import tirx
from tvm.ir import Expr, Var
from tvm_ffi import structural_map

from tunespace import api, kit
from tunespace.api import Declined, Target, hookimpl
from tunespace.kit import Fragment, address_of

TUNESPACE_API = 1

TILE = 16
SCRATCHPAD, ACCUMULATOR = "local.scratchpad", "local.accumulator"
SCRATCHPAD_BYTES, ACCUMULATOR_BYTES = "matrix_npu.scratchpad_bytes", "matrix_npu.accumulator_bytes"


def is_ours(target: Target) -> bool | Declined:
    return SCRATCHPAD_BYTES in target.attributes or Declined("needs the target matrix-npu/npu")


def call(instruction: str, *operands: Expr | int) -> Expr:
    """A call of one of the model's functions, whose numbers all have 64 bits."""
    widened = [tirx.const(operand, "int64") if isinstance(operand, int) else operand for operand in operands]
    return tirx.call_extern("void", f"npu_{instruction}", *widened)


@dataclass(frozen=True)
class MatrixUnit(api.IntrinGroup):
    """c[16, 16] += a[16, 16] @ b[16, 16] in float32, from the scratchpad into the accumulator."""

    name: str = "matrix-npu-matrix-unit"

    def serves(self, target: Target) -> bool | Declined:
        return is_ours(target)

    def capacities(self, target: Target) -> Mapping[str, int]:
        return {SCRATCHPAD: target.attributes[SCRATCHPAD_BYTES], ACCUMULATOR: target.attributes[ACCUMULATOR_BYTES]}

    def intrinsics(self, read_scope: str, write_scope: str) -> Sequence[api.Intrinsics]:
        source, result = (Fragment(scope, "float32", (TILE, TILE)) for scope in (read_scope, write_scope))
        operand, total = (Fragment(scope, "float32", (TILE, TILE)) for scope in (SCRATCHPAD, ACCUMULATOR))

        def load(rows: Var, tile: Var) -> Expr:
            return call("load", address_of(tile), rows.access_ptr("r"), rows.strides[0].astype("int64"))

        def store(tile: Var, rows: Var) -> Expr:
            return call("store", address_of(tile), rows.access_ptr("w"), rows.strides[0].astype("int64"))

        def layout(b_transposed: bool) -> api.Intrinsics:
            def multiply(a: Var, b: Var, c: Var) -> Expr:
                return call("multiply", address_of(c), address_of(a), address_of(b), int(b_transposed))

            return api.Intrinsics(
                compute=kit.matmul_intrinsic(operand, operand, total, multiply, b_transposed=b_transposed),
                init=kit.fill_intrinsic(total, lambda c: call("clear", address_of(c))),
                load_a=kit.copy_intrinsic(source, operand, load),
                load_b=kit.copy_intrinsic(source, operand, load),
                store=kit.copy_intrinsic(total, result, store),
            )

        return [layout(b_transposed=False), layout(b_transposed=True)]


@dataclass(frozen=True)
class Simulator(kit.LlvmBackend):
    """Compile the control core's code for this machine, link the model in, and read its count of cycles."""

    name: str = "matrix-npu-simulator"

    def serves(self, target: Target) -> bool | Declined:
        return super().serves(target) and is_ours(target)

    def sources(self, target: Target) -> Sequence[api.ExternalSource]:
        sizes = {"SCRATCHPAD_BYTES": SCRATCHPAD_BYTES, "ACCUMULATOR_BYTES": ACCUMULATOR_BYTES}
        flags = tuple(f"-D{macro}={int(target.attributes[name])}" for macro, name in sizes.items())
        return [api.ExternalSource(Path(__file__).with_name("model.c").read_text(), flags, name="model.c")]

    def runner(self, target: Target) -> api.DeviceRunner:
        return kit.StandaloneRunner(self, target, counter="npu_cycles", hertz=1e9)

    def compile(self, lowered: api.Lowered, context: api.Context) -> tvm.runtime.Module:
        functions = {name: on_the_control_core(func) for name, func in lowered.mod.functions_items()}
        return super().compile(replace(lowered, mod=tvm.IRModule(functions, lowered.mod.attrs)), context)


def on_the_control_core(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Run every loop in order, and charge for each element stored. Work that cost no cycles would always win."""

    def in_order(loop: tirx.For) -> tirx.For:
        is_plain = loop.kind not in (tirx.ForKind.PARALLEL, tirx.ForKind.VECTORIZED)
        return loop if is_plain else tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.SERIAL, loop.body)

    def charged(store: tirx.BufferStore) -> tirx.Stmt:
        lanes = tvm.DataType(kit.ir.dtype_of(store.value)).lanes
        return tirx.SeqStmt([tirx.Evaluate(call("control_work", lanes)), store])

    return structural_map(func, [(tirx.For, in_order), (tirx.BufferStore, charged)])


@dataclass(frozen=True)
class Tiling(kit.CoreTensorization):
    """Stream tiles through the scratchpad."""

    name: str = "matrix-npu-tiling"

    promise = 60  # above the CPU's rules, so that a guess uses the matrix unit


@hookimpl
def tunespace_targets() -> list[api.NamedTarget]:
    attributes = {"kind": "llvm", "num-cores": 1, SCRATCHPAD_BYTES: 32 << 10, ACCUMULATOR_BYTES: 16 << 10}
    return [api.NamedTarget("matrix-npu/npu", attributes, rule_set="matrix-npu-rules")]


@hookimpl
def tunespace_rule_sets() -> list[api.RuleSet]:
    """Products go to the matrix unit, and the control core's plain loops do the rest."""
    return [api.RuleSet("matrix-npu-rules", components=("matrix-npu-tiling", "cpu-loops"))]


@hookimpl
def tunespace_intrin_groups() -> list[api.IntrinGroup]:
    return [MatrixUnit()]


@hookimpl
def tunespace_backends() -> list[api.Backend]:
    return [Simulator()]


@hookimpl
def tunespace_rules() -> list[api.Rule]:
    return [Tiling()]
