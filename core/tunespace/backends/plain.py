"""The back end for every target that has no other."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tvm.tirx import PrimFunc

from tunespace.api import Backend, Declined, Phase, Target, hookimpl
from tunespace.kit import ir

TUNESPACE_API = 1
TUNESPACE_SOURCES = ("tunespace.api", "tunespace.kit")

# What every GPU has, for a target that does not state its limits.
_MINIMUMS = {"max_threads_per_block": 256, "max_shared_memory_per_block": 16 << 10}


@dataclass(frozen=True)
class PlainBackend(Backend):
    """Build with TVM alone, and run if TVM's runtime has the device. For OpenCL and Metal, building is source."""

    name: str = "plain"

    phase = Phase.FINISH
    is_generic = True

    def suggested_packages(self, target: Target) -> Sequence[str]:
        return ("tunespace-simt-tiling", "tunespace-cross-thread-reduce") if target.is_gpu else ()

    def accepts(self, func: PrimFunc, target: Target) -> bool | Declined:
        lacks_a_type = target.kind in ("metal", "webgpu") and "float64" in ir.types_in(func)
        return not lacks_a_type or Declined(f"{target.kind} has no float64")

    def complete(self, attributes: Mapping[str, Any]) -> Mapping[str, Any]:
        target = Target("", attributes).tvm
        lacking = [name for name in _MINIMUMS if name in target.kind.options and name not in target.attrs]
        return {**attributes, **{name: _MINIMUMS[name] for name in lacking}}


@hookimpl
def tunespace_backends() -> list[Backend]:
    return [PlainBackend()]
