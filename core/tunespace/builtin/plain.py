"""The back end for every target that has no other."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tunespace.api import Backend, Phase, Target

_MINIMUMS = {"max_threads_per_block": 256, "max_shared_memory_per_block": 16 << 10}


@dataclass(frozen=True)
class PlainBackend(Backend):
    """Build with TVM alone, and run if TVM's runtime has the device. For OpenCL and Metal, building is source."""

    name: str = "plain"

    phase = Phase.FINISH

    def complete(self, attributes: Mapping[str, Any]) -> Mapping[str, Any]:
        target = Target("", attributes).tvm
        lacking = [x for x in _MINIMUMS if x in target.kind.options and x not in target.attrs]
        return {**attributes, **{x: _MINIMUMS[x] for x in lacking}}
