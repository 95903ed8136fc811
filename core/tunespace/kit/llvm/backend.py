"""How this machine's CPU is detected, and how any CPU is compiled for."""

import platform
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import psutil
import tvm
from tvm.target import codegen

from tunespace.api import Backend, Context, Declined, Lowered, Peak, Target
from tunespace.kit import ir
from tunespace.kit.llvm.peak import measured_peak, speed_over_float32
from tunespace.kit.llvm.scalar_math import with_exact_scalars
from tunespace.kit.llvm.threads import T, configure_pool, safe_after_fork
from tunespace.kit.llvm.vector_math import with_vector_math
from tunespace.machine import usable_cpus
from tunespace.rewriting import rewritten


@dataclass(frozen=True)
class LlvmBackend(Backend):
    """A back end that compiles for any CPU that LLVM knows, and runs kernels on this machine's.

    Subclass it for an accelerator that such a CPU controls.
    """

    shares_host = True

    def serves(self, target: Target) -> bool | Declined:
        return target.kind == "llvm" or Declined("needs an llvm target")

    def detect(self, name: str) -> Mapping[str, Any]:
        """The attributes of this machine's processor."""
        attributes = {"kind": "llvm", "mtriple": _host_triple(), "mcpu": codegen.llvm_get_system_cpu()}
        # A virtual machine may hide features of its processor model, or the model itself.
        usual = _features(tvm.target.Target(attributes))
        changes = [("+" if on else "-") + name for name, on in _host_features().items() if on != (name in usual)]
        return {**attributes, "mattr": sorted(changes)} if changes else attributes

    def complete(self, attributes: Mapping[str, Any]) -> Mapping[str, Any]:
        cores = min(usable_cpus(), psutil.cpu_count(logical=False) or usable_cpus())
        completed = {"mtriple": _host_triple(), "num-cores": cores, **attributes}
        if "mcpu" in completed:
            models = codegen.llvm_get_cpu_archlist(tvm.target.Target({"kind": "llvm", "mtriple": completed["mtriple"]}))
            is_valid = tvm.get_global_func("target.llvm_is_valid_cpu")
            if completed["mcpu"] not in models and not is_valid(completed["mcpu"], completed["mtriple"]):
                raise ValueError(f'LLVM knows no processor "{completed["mcpu"]}" for {completed["mtriple"]}')
        return completed

    def suggested_packages(self, target: Target) -> Sequence[str]:
        return ["tunespace-x86-amx"] * any(map(target.has_feature, ("amx-bf16", "amx-int8")))

    def compiler(self, target: Target) -> str | Declined:
        if self.device_name(target) and isinstance(linker := self.linker(target), Declined):
            return linker
        return f"LLVM {codegen.llvm_version_major()}"

    def device_name(self, target: Target) -> str | Declined:
        if self.runner(target) is not None:
            return self.name
        return refusal if isinstance(refusal := self.loads_here(target), Declined) else _processor_model()

    def loads_here(self, target: Target) -> bool | Declined:
        wanted, here = (triple.split("-")[0] for triple in (target.attributes["mtriple"], _host_triple()))
        if wanted.replace("arm64", "aarch64") != here.replace("arm64", "aarch64"):
            return Declined(f"the target is {wanted} and this machine is {here}")
        host = _host_features()
        if lacking := sorted(name for name in _features(target.tvm) if host.get(name) is False and _computes(name)):
            return Declined(f"this processor lacks {', '.join(lacking)}")
        return True

    def prepare(self, target: Target) -> None:
        configure_pool(target.cores)

    def guarded(self, call: Callable[..., T]) -> Callable[..., T]:
        return safe_after_fork(call)

    def peak(self, target: Target, dtype: str) -> Peak | Declined:
        if self.runner(target) is not None:  # what could be measured here is the host
            return super().peak(target, dtype)
        peak = measured_peak(self, target)
        return replace(peak, operations=peak.operations * speed_over_float32(target, dtype))

    def compile(self, lowered: Lowered, context: Context) -> tvm.runtime.Module:
        target = context.target.tvm
        if context.numerics.fast_math:
            target = tvm.target.Target({**target.export(), "fast-math": True})
        mod = _with_boolean_logic(with_exact_scalars(with_vector_math(_with_serial_fills(lowered.mod))))
        return self._with_sources(self.generate(replace(lowered, mod=mod), target), lowered, context.target)


def _with_serial_fills(mod: tvm.IRModule) -> tvm.IRModule:
    """Leave to LLVM's vectoriser each loop that stores the same bfloat16 in every lane. TVM's own cannot compile it."""

    def rewrite(loop: tvm.tirx.For) -> tvm.tirx.For:
        if loop.kind != tvm.tirx.ForKind.VECTORIZED:
            return loop
        varying = {loop.loop_var, *(binding.var for binding in ir.find_all(loop, tvm.tirx.Bind))}
        values = [store.value for store in ir.find_all(loop, tvm.tirx.BufferStore)]
        if not any(ir.dtype_of(value) == "bfloat16" and varying.isdisjoint(ir.variables([value])) for value in values):
            return loop
        return tvm.tirx.For(loop.loop_var, loop.min, loop.extent, tvm.tirx.ForKind.SERIAL, loop.body)

    return rewritten(mod, (tvm.tirx.For, rewrite))


def _with_boolean_logic(mod: tvm.IRModule) -> tvm.IRModule:
    """Turn comparisons of booleans into logic. TVM would emit LLVM's instruction for floats, which LLVM refuses."""

    def rewrite(test: tvm.tirx.EQ | tvm.tirx.NE) -> tvm.ir.Expr:
        if ir.dtype_of(test.a) != "bool":
            return test
        differ = tvm.tirx.bitwise_xor(test.a, test.b)
        return differ if isinstance(test, tvm.tirx.NE) else tvm.tirx.Not(differ)

    return rewritten(mod, ((tvm.tirx.EQ, tvm.tirx.NE), rewrite))


def _computes(feature: str) -> bool:
    """Whether generated arithmetic can use a feature. Hypervisors often hide the others, which does no harm."""
    return feature.startswith(("sse", "ssse", "avx", "fma", "f16c", "amx", "bmi", "sve", "sme", "dotprod", "i8mm"))


def _features(target: tvm.target.Target) -> set[str]:
    return {str(feature) for feature in codegen.llvm_get_cpu_features(target)}


@cache
def _host_features() -> dict[str, bool]:
    return {str(k): bool(int(v)) for k, v in tvm.get_global_func("tvm.codegen.llvm.GetHostCPUFeatures")().items()}


def _host_triple() -> str:
    return str(codegen.llvm_get_system_triple())


@cache
def _processor_model() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
