"""The shared tensorization, with the defaults that suit NVIDIA's GPUs."""

from dataclasses import dataclass

from tunespace.api import Declined, Target
from tunespace.kit import WarpTensorization
from tunespace_tensorcore_wmma.groups import needs_sm


@dataclass(frozen=True)
class WmmaTiling(WarpTensorization):
    """Put matmuls and convolutions on tensor cores, padded where needed, with their epilogues fused."""

    name: str = "wmma-tiling"
    read_scope: str = "shared.dyn"
    write_scope: str = "shared.dyn"
    prefetch: tuple[int, ...] = (1, 2, 3)

    promise = 40

    def serves(self, target: Target) -> bool | Declined:
        return needs_sm(target, 70)
