"""The hardware that a space is resolved for, and the numerics that it allows."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import tvm

_CUDA_STATIC_SHARED_BYTES = 48 << 10
_CUDA_RESERVED_SHARED_BYTES = 1 << 10  # that the driver takes for each block, from sm_80 on
_X86_VECTOR_BITS = (("avx512f", 512), ("avx", 256))

# What a GPU is taken to have when its target does not say. These are the figures of a mid-sized NVIDIA card.
_USUAL_MULTIPROCESSORS = 64
_USUAL_REGISTERS = 1 << 16


@dataclass(frozen=True)
class Target:
    """A TVM target that keeps its name, with the limits that TVM has no attribute for."""

    name: str
    attributes: Mapping[str, Any]
    """TVM's attributes, `kind` included; on a GPU perhaps `multiprocessors`; and a vendor's own, as `vendor.name`."""

    def __hash__(self) -> int:
        return hash(self.key)

    def __reduce__(self) -> tuple[Any, ...]:
        return Target, (self.name, dict(self.attributes))  # without the cached TVM object

    @cached_property
    def key(self) -> str:
        """The target's identity: its attributes as canonical JSON. The name plays no part."""
        return json.dumps(self.attributes, sort_keys=True, separators=(",", ":"))

    @cached_property
    def tvm(self) -> tvm.target.Target:
        return tvm.target.Target({k: v for k, v in self.attributes.items() if k != "multiprocessors" and "." not in k})

    @property
    def kind(self) -> str:
        """TVM's target kind: `llvm`, `cuda`, `opencl`, ..."""
        return self.attributes["kind"]

    @property
    def is_gpu(self) -> bool:
        return "gpu" in self.tvm.keys

    @property
    def is_cpu(self) -> bool:
        return "cpu" in self.tvm.keys

    @property
    def cores(self) -> int:
        """CPU threads, or GPU multiprocessors. A GPU that does not say counts as a mid-sized one."""
        key, default = ("multiprocessors", _USUAL_MULTIPROCESSORS) if self.is_gpu else ("num-cores", 1)
        return self.attributes.get(key, default)

    @property
    def warp_size(self) -> int:
        return self.attributes.get("thread_warp_size", 1)

    @property
    def max_threads(self) -> int:
        """The most threads that one block may have."""
        return self.attributes["max_threads_per_block"]

    @property
    def max_shared_bytes(self) -> int:
        """The most shared memory that one block may have, static and dynamic together."""
        return self.attributes["max_shared_memory_per_block"]

    @property
    def max_static_shared_bytes(self) -> int:
        """The part of `max_shared_bytes` that scope `shared` may take. CUDA gives the rest to `shared.dyn`."""
        limit = self.max_shared_bytes
        return min(limit, _CUDA_STATIC_SHARED_BYTES) if self.kind == "cuda" else limit

    @property
    def reserved_shared_bytes(self) -> int:
        """Shared memory that each resident block takes from its multiprocessor, on top of what it asks for."""
        return _CUDA_RESERVED_SHARED_BYTES if self.sm >= 80 else 0

    @property
    def registers(self) -> int:
        """The register file: 32-bit registers in a GPU's multiprocessor, or vector registers in a CPU's core."""
        if self.is_gpu:
            return self.attributes.get("registers_per_block", _USUAL_REGISTERS)
        return 16 if self._is_x86 and self.vector_bits < 512 else 32

    @property
    def max_thread_registers(self) -> int:
        """The 32-bit registers that one thread of a GPU can address."""
        return 255

    @property
    def max_cluster_blocks(self) -> int:
        """Blocks in the largest thread-block cluster that every card of the architecture runs; 1 without clusters."""
        return 8 if self.sm >= 90 else 1

    @property
    def max_extents(self) -> Mapping[str, int]:
        """The largest extent of each thread axis that has a limit of its own, beside `max_threads`."""
        return {"threadIdx.z": 64, "blockIdx.x": 2**31 - 1, "blockIdx.y": 65535, "blockIdx.z": 65535}

    @property
    def sm(self) -> int:
        """CUDA's compute capability times ten (90 for `sm_90a`); 0 on any other target."""
        found = re.match(r"sm_(\d+)", self.attributes.get("arch", "")) if self.kind == "cuda" else None
        return int(found[1]) if found else 0

    def has_feature(self, feature: str) -> bool:
        """Whether an LLVM target has an instruction-set feature, such as `avx512vnni` or `dotprod`."""
        return self.kind == "llvm" and bool(tvm.target.codegen.target_has_features(feature, self.tvm))

    @cached_property
    def vector_bits(self) -> int:
        """The width of a CPU's vector registers."""
        if self._is_x86:
            return next((bits for feature, bits in _X86_VECTOR_BITS if self.has_feature(feature)), 128)
        return self.attributes.get("vector-width") or 128

    @property
    def _is_x86(self) -> bool:
        return self.attributes.get("mtriple", "").startswith("x86")


@dataclass(frozen=True)
class Numerics:
    """Losses of precision that the user accepts. Reordering a sum and widening it are always allowed."""

    tf32: bool = False
    """Multiply float32 operands with 10 bits of mantissa."""
    tf32x3: bool = False
    """Multiply float32 operands as three tf32 products (3xTF32)."""
    fast_math: bool = False
    """Use the compiler's approximate division, square root and transcendental functions."""

    @property
    def enabled(self) -> frozenset[str]:
        return frozenset(field.name for field in fields(self) if getattr(self, field.name))
