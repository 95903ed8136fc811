"""RISC-V's vector extension: a target, one instruction, and a back end that runs its kernels under QEMU.

It needs Debian's `qemu-user`, `gcc-riscv64-linux-gnu` and `libc6-dev-riscv64-cross`. QEMU shows that values are right.
Its times are those of the emulation, so measure on a board, through `--rpc` or another runner, before shipping.
"""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import tvm.tirx.script.builder as T
from tvm import tirx
from tvm.ir import Var

from tunespace import api, kit
from tunespace.api import Declined, Target, hookimpl

TUNESPACE_API = 1

_QEMU, _VECTOR_BITS = "qemu-riscv64", 256
_EMULATED = "qemu.cpu"  # this target attribute has QEMU's name for the processor, and so is part of the lock


@dataclass(frozen=True)
class MultiplyAccumulate(api.IntrinGroup):
    """`vfmacc.vf`, twice: c[lanes] += a[2] @ b[2, lanes]. LLVM selects it for a scalar times a vector."""

    name: str = "rvv-vfmacc"
    lanes: int = 16

    def serves(self, target: Target) -> bool | Declined:
        is_riscv = target.attributes.get("mtriple", "").startswith("riscv64")
        return (is_riscv and target.has_feature("v")) or Declined("needs a RISC-V processor with vectors")

    def intrinsics(self, read_scope: str, write_scope: str) -> Sequence[api.Intrinsics]:
        def emit(a: Var, b: Var, c: Var) -> None:
            row = tirx.Ramp(0, 1, self.lanes)
            for k in range(2):
                T.buffer_store(c, tirx.Broadcast(a[k], self.lanes) * b[k, row] + c[row], [row])

        a, b = kit.Fragment(read_scope, "float32", (2,)), kit.Fragment(read_scope, "float32", (2, self.lanes))
        return [api.Intrinsics(kit.matmul_intrinsic(a, b, kit.Fragment("local", "float32", (self.lanes,)), emit))]


@dataclass(frozen=True)
class Qemu(kit.LlvmBackend):
    """Cross-compile with LLVM, and run each kernel under QEMU's user mode."""

    name: str = "riscv-qemu"

    def serves(self, target: Target) -> bool | Declined:
        return _EMULATED in target.attributes or Declined("needs the target riscv/qemu-rv64gcv")

    def device_name(self, target: Target) -> str | Declined:
        if shutil.which(_QEMU) is None:
            return Declined(f"{_QEMU} is not on PATH; install qemu-user")
        return self.linker(target) and kit.run_tool([_QEMU, "--version"]).stdout.splitlines()[0]

    def runner(self, target: Target) -> api.DeviceRunner:
        root = _library_root(linker) if (linker := self.linker(target)) else ""
        return kit.StandaloneRunner(self, target, emulator=(_QEMU, "-cpu", target.attributes[_EMULATED], "-L", root))


def _library_root(compiler: str) -> str:
    """The folder under which the cross-compiler keeps the target's C library and loader."""
    return str(Path(kit.run_tool([compiler, "-print-file-name=libc.so.6"]).stdout.strip()).resolve().parents[1])


@hookimpl
def tunespace_targets() -> list[api.NamedTarget]:
    processor = {"kind": "llvm", "mtriple": "riscv64-linux-gnu", "mcpu": "generic-rv64", "mabi": "lp64d"}
    features = {"mattr": ["+m", "+a", "+f", "+d", "+c", "+v", f"+zvl{_VECTOR_BITS}b"], "vector-width": _VECTOR_BITS}
    emulation = {"num-cores": 1, _EMULATED: f"rv64,v=true,vlen={_VECTOR_BITS},vext_spec=v1.0"}
    return [api.NamedTarget("riscv/qemu-rv64gcv", processor | features | emulation)]


@hookimpl
def tunespace_intrin_groups() -> list[api.IntrinGroup]:
    return [MultiplyAccumulate()]


@hookimpl
def tunespace_backends() -> list[api.Backend]:
    return [Qemu()]


@hookimpl
def tunespace_rules() -> list[api.Rule]:
    return [kit.CoreTensorization("rvv-tiling")]
