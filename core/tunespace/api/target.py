"""The hardware that a space is resolved for, and the numerics that it allows."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import tvm

_CUDA_STATIC_SHARED_BYTES = 48 << 10
_VECTOR_BITS = (("avx512f", 512), ("avx", 256))


@dataclass(frozen=True)
class Target:
    """A TVM target that keeps its name, with the limits that TVM has no attribute for."""

    name: str
    attributes: Mapping[str, Any]
    """TVM's attributes, `kind` included, and on a GPU perhaps `multiprocessors`."""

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
        return tvm.target.Target({k: v for k, v in self.attributes.items() if k != "multiprocessors"})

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
        return self.attributes.get("multiprocessors", 64) if self.is_gpu else self.attributes.get("num-cores", 1)

    @property
    def warp_size(self) -> int:
        return self.attributes.get("thread_warp_size", 1)

    @property
    def max_threads(self) -> int:
        """Threads in one block."""
        return self.attributes["max_threads_per_block"]

    @property
    def max_shared_bytes(self) -> int:
        """Shared memory for one block, static and dynamic together."""
        return self.attributes["max_shared_memory_per_block"]

    @property
    def max_static_shared_bytes(self) -> int:
        """The part of it that scope `shared` may take. CUDA gives the rest to `shared.dyn` alone."""
        limit = self.max_shared_bytes
        return min(limit, _CUDA_STATIC_SHARED_BYTES) if self.kind == "cuda" else limit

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
        if self.attributes.get("mtriple", "").startswith("x86"):
            return next((bits for feature, bits in _VECTOR_BITS if self.has_feature(feature)), 128)
        return self.attributes.get("vector-width") or 128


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
        return frozenset(x.name for x in fields(self) if getattr(self, x.name))
