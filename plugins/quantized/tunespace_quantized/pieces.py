"""What the kernels share whose threads each stream their own pieces of the codes: those of `few_rows` and `batch`."""

from typing import ClassVar

import tvm
from tvm.script.ir_builder import IRBuilder

from tunespace.api import Declined, Lowered, Target
from tunespace.kit import cuda_launch, cuda_main, ir, largest
from tunespace_quantized.problem import ceil_div
from tunespace_quantized.source import source_of
from tunespace_quantized.tiles import TiledConfig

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
    def shared_bytes(self) -> int:
        raise NotImplementedError

    @property
    def block_steps(self) -> int:
        """The most steps of the depth that a block takes."""
        raise NotImplementedError

    @property
    def row_tiles(self) -> int:
        """How many matrix instructions a tile's rows need."""
        return ceil_div(self.tile_rows, 8)

    @property
    def step_codes(self) -> int:
        """How much of the depth a step of four pieces covers."""
        return 4 * self.problem.piece_codes

    @property
    def steps(self) -> int:
        return ceil_div(self.problem.gemm.depth.extent, self.step_codes)

    @property
    def block_groups(self) -> int:
        """The most groups that a block's part of the depth touches."""
        codes, size = self.block_steps * self.step_codes, self.problem.gemm.group_size
        unit = codes if self.steps == self.block_steps * self.splits else self.step_codes  # blocks start at multiples
        is_aligned = self.splits == 1 or unit % size == 0 or (unit == codes and size % codes == 0)
        return ceil_div(codes, size) + (not is_aligned) if self.problem.gemm.weight.group.extent > 1 else 1

    @property
    def term_pitch(self) -> int:
        """From one column's terms to the next column's: an odd number of pairs, which spreads them over the banks."""
        return 2 * (ceil_div(self.block_groups, 2) | 1)

    @property
    def terms_bytes(self) -> int:
        return self.tile_columns * self.term_pitch * self.problem.term_bytes

    @property
    def codes_are_read_once(self) -> bool:
        """Whether the L2 cache should drop the codes first, and keep activations, terms and instructions instead."""
        (rows, columns, depth), bits = self.problem.gemm.extents, self.problem.gemm.weight.bits
        cache = int(self.target.attributes.get("l2_cache_size_bytes") or _USUAL_CACHE_BYTES)
        return largest(rows) <= self.tile_rows and columns * depth * bits // 8 >= cache // _LARGE_SHARE

    @property
    def constants(self) -> dict[str, int | bool]:
        names = (
            "threads tile_rows tile_columns splits uses_mma column_tiles block_groups term_pitch codes_are_read_once"
        )
        return {name.upper(): getattr(self, name) for name in names.split()}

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
