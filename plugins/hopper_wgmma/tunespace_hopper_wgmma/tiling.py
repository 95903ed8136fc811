"""One setting of the knobs: what follows from it, and whether the hardware allows it."""

from dataclasses import dataclass
from functools import cached_property
from math import gcd, prod

from tunespace.api import Declined, Target, ir
from tunespace_hopper_wgmma.convolution import patch_counts, patch_for
from tunespace_hopper_wgmma.epilogue import Epilogue
from tunespace_hopper_wgmma.instruction import ROW_BYTES
from tunespace_hopper_wgmma.problem import Problem

WARP_ROWS = 16
"""Each warp of a warpgroup holds this many of wgmma's 64 rows."""

_REGISTERS = {1: 232, 2: 232, 3: 160}  # for a consumer thread, by the number of consumers
_WORKING_REGISTERS = 40  # addresses, descriptors and the epilogue's temporaries
_ALIGNMENT_SLACK = 1024
_BARRIER_BYTES = 16
_MAX_STAGING_BUFFERS = 4


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


@dataclass(frozen=True, eq=False)
class Tiling:
    problem: Problem
    epilogue: Epilogue
    target: Target
    tile_m: int
    tile_n: int
    stages: int
    cluster_m: int
    """Blocks above one another, which share their loads of B."""
    cluster_n: int
    """Blocks side by side, which share their loads of A."""
    raster: int
    """Tiles are visited in bands of this many clusters' rows, so that a wave's operands stay in L2."""
    pingpong: bool
    """Two consumers take whole tiles in turn, so that one's epilogue hides behind the other's multiplications."""
    split_k: int
    """Blocks of a cluster that share one tile's sum."""

    @property
    def consumers(self) -> int:
        """Warpgroups that multiply."""
        return 2 if self.pingpong or self.tile_m == 256 else self.tile_m // 64

    @property
    def slabs(self) -> int:
        """Pieces of 64 rows that each of them holds."""
        return self.tile_m // 64 // (1 if self.pingpong else self.consumers)

    @property
    def cluster(self) -> int:
        return self.cluster_m * self.cluster_n * self.split_k

    @property
    def patch(self) -> tuple[int, ...]:
        return patch_for(self.problem.window, self.tile_m) if self.problem.window else ()

    @cached_property
    def tiles(self) -> tuple[int, int]:
        """Along M and along N."""
        _, m, n, _ = self.problem.extents
        window = self.problem.window
        return prod(patch_counts(window, self.patch)) if window else ceil_div(m, self.tile_m), ceil_div(n, self.tile_n)

    @property
    def units(self) -> tuple[int, int]:
        """The same, counting a cluster's tiles as one."""
        return ceil_div(self.tiles[0], self.cluster_m), ceil_div(self.tiles[1], self.cluster_n)

    @cached_property
    def waves(self) -> int:
        # A cluster lies within one GPC, and GPCs differ in size, so large ones reach about 120 multiprocessors of 132.
        resident = (
            self.target.cores // self.cluster if self.cluster <= 2 else self.target.cores * 10 // 11 // self.cluster
        )
        return ceil_div(self.problem.extents[0] * prod(self.units), max(1, resident))

    @property
    def blocks(self) -> int:
        """A split tile takes a cluster of its own. Otherwise blocks persist: as few as need no further wave."""
        units = self.problem.extents[0] * prod(self.units)
        return self.cluster * (units if self.split_k > 1 else ceil_div(units, self.waves))

    @property
    def out_bytes(self) -> int:
        return ir.bytes_of(self.problem.out.dtype)

    @property
    def columns(self) -> int:
        """Those of a tile that one block writes."""
        return self.tile_n // self.split_k

    @cached_property
    def chunk(self) -> int:
        """The epilogue works through this many columns at a time."""
        return gcd(self.columns, min(64, max(8, ROW_BYTES // self.out_bytes)))

    @cached_property
    def is_staged(self) -> bool:
        """Whether results leave through shared memory and TMA. If not, each thread stores its own."""
        out = self.problem.out
        addressable = out.is_row_major and out.tma_fault is None and self.out_bytes in (2, 4)
        return addressable and self.split_k == 1 and self.chunk * self.out_bytes >= 32

    @property
    def stage_bytes(self) -> int:
        return (self.tile_m + self.tile_n) * ROW_BYTES

    @property
    def _buffer_bytes(self) -> int:
        """One staging buffer for every consumer warp."""
        return 4 * self.consumers * WARP_ROWS * self.chunk * self.out_bytes if self.is_staged else 0

    @cached_property
    def staging_buffers(self) -> int:
        """As many as the stages leave room for."""
        if not self.is_staged:
            return 0
        room = self.target.max_shared_bytes - self._ring_bytes
        wanted = min(self.slabs * self.columns // self.chunk, _MAX_STAGING_BUFFERS * 64 // self.chunk)
        return max(1, min(wanted, room // self._buffer_bytes))

    @property
    def _ring_bytes(self) -> int:
        return _ALIGNMENT_SLACK + self.stages * (self.stage_bytes + _BARRIER_BYTES)

    @property
    def shared_bytes(self) -> int:
        return self._ring_bytes + self.staging_buffers * self._buffer_bytes

    @property
    def has_room_for_a_stage(self) -> bool:
        return self._ring_bytes + self.stage_bytes + self._buffer_bytes <= self.target.max_shared_bytes

    @property
    def spare_registers(self) -> int:
        sums = (self.slabs + self.problem.wgmma.promotes) * self.tile_n // 2
        temporaries = min(16, self.problem.epilogue_cost // 2) + 8 * self.epilogue.streams
        return _REGISTERS[self.consumers] - _WORKING_REGISTERS - sums - temporaries

    @property
    def chunks_ahead(self) -> int:
        """How many chunks of the epilogue's inputs are loaded into registers before they are needed."""
        chunks = self.slabs * self.columns // self.chunk
        registers = self.epilogue.registers(self.chunk)
        if not registers:
            return chunks
        # Without a whole matrix among them they are in cache, and a second slab's would only make ptxas spill.
        return min(chunks if self.epilogue.streams else chunks // self.slabs, self.spare_registers // registers)

    def refusal(self) -> Declined | None:
        problem = self.problem
        if self.pingpong and (self.tile_m > 128 or self.split_k > 1):
            return Declined("a ping-pong consumer holds a whole tile, of at most 128 rows")
        if self.split_k > 1 and self.cluster > self.split_k:
            return Declined("a cluster either splits a tile or shares loads")
        if self.spare_registers < self.epilogue.registers(self.chunk):
            return Declined("the tile and the epilogue's inputs do not fit the registers")
        if self.consumers == 3 and self.tile_n > 192:
            return Declined("one instruction must fit the 128 registers that each of 512 threads starts with")
        if self.tile_n % (8 * self.split_k) or self.split_k > problem.k_steps:
            return Declined("the tile cannot be split that many ways")
        if self.split_k > 1 and 4 * self.tile_m * self.tile_n > self.stages * self.stage_bytes:
            return Declined("the partial sums do not fit the stages, through which they are exchanged")
        if self.tile_n % (8 * self.cluster_m if problem.b.is_row_major else 64):
            return Declined("B's share of the tile is not whole swizzle patterns")
        if problem.window and self.tile_m == 192:
            return Declined("a patch of pixels has a power of two of them")
        if self.shared_bytes > self.target.max_shared_bytes:
            return Declined(f"needs {self.shared_bytes} bytes of shared memory of {self.target.max_shared_bytes}")
        return None
