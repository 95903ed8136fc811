"""What the kernels share whose threads each stream their own pieces of the codes: those of `few_rows` and `batch`."""

from typing import ClassVar

import tvm
from tvm.script.ir_builder import IRBuilder

from tunespace.api import Declined, Lowered, Target
from tunespace.kit import cuda_launch, cuda_main, ir, largest
from tunespace_quantized.problem import PIECE_BYTES, ceil_div
from tunespace_quantized.source import source_of
from tunespace_quantized.tiles import TiledConfig

PART_BYTES = 16 * 8 * 4
"""The sums of 16 columns and 8 rows, in float32."""

_FIRST_SM_WITH_MMA = 80
_USUAL_CACHE_BYTES = 40 << 20
_LARGE_SHARE = 4  # codes that fill this part of the L2 cache are taken to be gone from it by the next call


def has_mma(target: Target) -> bool | Declined:
    return target.sm >= _FIRST_SM_WITH_MMA or Declined(f"needs an NVIDIA GPU of sm_{_FIRST_SM_WITH_MMA} or later")


class PieceConfig(TiledConfig):
    kernel: ClassVar[str]
    uses_mma: ClassVar[bool] = True

    @property
    def threads(self) -> int:
        raise NotImplementedError

    @property
    def working_bytes(self) -> int:
        """The shared memory that a block needs for its own part of the sums."""
        raise NotImplementedError

    @property
    def parts(self) -> int:
        """How many parts of 16 columns and 8 rows a tile's sums have."""
        return self.tile_columns // 16 * self.row_tiles

    @property
    def received_at(self) -> int:
        """Where a barrier lies in shared memory, and after it the parts that the cluster's blocks send to this one."""
        return ceil_div(self.working_bytes, PIECE_BYTES) * PIECE_BYTES

    @property
    def shared_bytes(self) -> int:
        received = PIECE_BYTES + ceil_div(self.parts, self.splits) * self.splits * PART_BYTES
        return self.received_at + received * (self.splits > 1)

    @property
    def row_tiles(self) -> int:
        """How many matrix instructions a tile's rows need."""
        return ceil_div(self.tile_rows, 8)

    @property
    def step_codes(self) -> int:
        """How much of the depth a step of four pieces covers."""
        return 4 * self.problem.piece_codes

    @property
    def codes_are_read_once(self) -> bool:
        """Whether the L2 cache should drop the codes first, and keep activations, terms and instructions instead."""
        (rows, columns, depth), bits = self.problem.gemm.extents, self.problem.gemm.weight.bits
        cache = int(self.target.attributes.get("l2_cache_size_bytes") or _USUAL_CACHE_BYTES)
        return largest(rows) <= self.tile_rows and columns * depth * bits // 8 >= cache // _LARGE_SHARE

    @property
    def constants(self) -> dict[str, int | bool]:
        names = ("threads", "uses_mma", "received_at", "codes_are_read_once")
        return super().constants | {name.upper(): getattr(self, name) for name in names}

    def lowered(self, resident: int = 0) -> Lowered:
        """`resident` is as in `cuda_launch`."""
        problem = self.problem
        with IRBuilder() as builder, cuda_main(problem.parameters, self.target) as values:
            cuda_launch(
                self.kernel,
                source_of(problem, self.kernel, self.constants),
                [ir.expression_of(problem.gemm.row.extent), *values.values()],
                blocks=self.blocks,
                threads=self.threads,
                cluster=self.splits if self.splits > 1 else None,
                shared_bytes=self.reserved(self.shared_bytes),
                resident=resident,
            )
        return Lowered(tvm.IRModule({"main": builder.get()}), "tirx", preparations=problem.preparations)
