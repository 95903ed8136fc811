"""One setting of the knobs: what follows from it, and whether the hardware allows it."""

from dataclasses import dataclass
from functools import cached_property
from math import gcd, prod

from tunespace.api import Declined
from tunespace.kit import Config, largest, smallest
from tunespace_hopper_wgmma.arrays import ceil_div
from tunespace_hopper_wgmma.boxes import Boxes
from tunespace_hopper_wgmma.epilogue import Epilogue
from tunespace_hopper_wgmma.forms import MAX_ELEMENTS, Form
from tunespace_hopper_wgmma.instruction import ROW_BYTES

WARP_ROWS = 16
"""The rows that each warp of a warpgroup holds, of wgmma's 64."""

PIECE_BYTES = WARP_ROWS * 8 * 4
"""The partial sums that a warp holds of 8 columns."""

CLUSTERS = {"1x1": (1, 1), "2x1": (2, 1), "1x2": (1, 2), "2x2": (2, 2), "4x1": (4, 1), "1x4": (1, 4)}
"""The shapes of a cluster that shares its loads, in blocks along M and along N."""

ACROSS_THE_CARD = 0
"""The value of `split_k` that shares each sum among as many blocks as fill the card. A second launch adds them up."""

MOST_UNROLLED_INSTRUCTIONS = 3500

Forms = dict[str, Form]
"""What the rule's `match` returns, by how the operands are read."""

_REGISTERS = {1: 232, 2: 232, 3: 160}  # that `setmaxnreg` gives a consumer thread, by the number of consumer warpgroups
_WORKING_REGISTERS = 40  # addresses, descriptors and the epilogue's temporaries
_ALIGNMENT_SLACK = 1024  # the swizzle pattern has to start at a multiple of this many bytes
_BARRIER_BYTES = 16  # a stage has two barriers, "full" and "empty"
_MAX_STAGING_BUFFERS = 4
_LOOPED_CHUNK = 32  # columns
_FEWEST_STEPS_OF_A_SHARE = 4


@dataclass(frozen=True)
class KernelShape(Config[Forms]):
    """The knobs and what follows from them. `HopperConfig` adds the cost model, which is a file of its own."""

    operands: str
    """Which of the problem's forms is computed."""
    tile_m: int
    tile_n: int
    consumers: str
    """With `pingpong`, two warpgroups take whole tiles in turn, so that one's epilogue hides behind the other's work.
    """
    cluster: str
    split_k: int
    """Blocks of a cluster that share one tile's sum, or `ACROSS_THE_CARD`."""
    stages: int
    raster: int
    """Tiles are visited in bands of this many clusters' rows, so that a wave's operands stay in L2."""

    @property
    def form(self) -> Form:
        return self.problem[self.operands]

    @property
    def epilogue(self) -> Epilogue:
        return self.form.epilogue

    @property
    def cluster_m(self) -> int:
        """Blocks above one another, which share their loads of B."""
        return CLUSTERS[self.cluster][0]

    @property
    def cluster_n(self) -> int:
        """Blocks side by side, which share their loads of A."""
        return CLUSTERS[self.cluster][1]

    @property
    def pingpong(self) -> bool:
        return self.consumers == "pingpong"

    @property
    def warpgroups(self) -> int:
        """How many consumer warpgroups multiply. One more warpgroup loads."""
        return 2 if self.pingpong or self.tile_m == 256 else self.tile_m // 64

    @property
    def slabs(self) -> int:
        """How many pieces of 64 rows each consumer warpgroup holds."""
        return self.tile_m // 64 // (1 if self.pingpong else self.warpgroups)

    @property
    def splits_in_cluster(self) -> bool:
        return self.split_k > 1

    @property
    def splits_across_card(self) -> bool:
        return self.split_k == ACROSS_THE_CARD

    @cached_property
    def shares(self) -> int:
        """How many blocks share one tile's sum."""
        if not self.splits_across_card:
            return self.split_k
        longest = smallest(self.form.k_steps) // _FEWEST_STEPS_OF_A_SHARE
        return min(self._resident_clusters // largest(self.unit_count), longest)

    @property
    def cluster_size(self) -> int:
        return self.cluster_m * self.cluster_n * max(1, self.split_k)

    @cached_property
    def rows(self) -> Boxes:
        boxes = self.form.rows(self.tile_m)
        assert boxes is not None
        return boxes

    @cached_property
    def tiles(self) -> tuple[int, int]:
        """How many tiles cover the output, along M and along N."""
        return ceil_div(self.rows.count * self.rows.capacity, self.tile_m), ceil_div(self.form.extents[2], self.tile_n)

    @property
    def units(self) -> tuple[int, int]:
        """How many clusters' worth of tiles cover the output, along M and along N."""
        return ceil_div(self.tiles[0], self.cluster_m), ceil_div(self.tiles[1], self.cluster_n)

    @property
    def unit_count(self) -> int:
        return self.form.extents[0] * prod(self.units)

    @property
    def _resident_clusters(self) -> int:
        # A cluster lies within one GPC, and GPCs differ in size, so large ones reach about 120 multiprocessors of 132.
        reached = self.target.cores if self.cluster_size <= 2 else self.target.cores * 10 // 11
        return max(1, reached // self.cluster_size)

    @cached_property
    def waves(self) -> int:
        return ceil_div(self.unit_count, self._resident_clusters)

    @property
    def clusters(self) -> int:
        """How many units are under way at once. Unless their sums are split, blocks persist from unit to unit."""
        return self.unit_count if self.shares > 1 else ceil_div(self.unit_count, self.waves)

    @property
    def blocks(self) -> int:
        return self.clusters * self.cluster_m * self.cluster_n * self.shares

    @property
    def pieces(self) -> int:
        """How many pieces of 16 rows by 8 columns cover the tiles."""
        batches, _, n, _ = self.form.extents
        return batches * self.units[0] * self.cluster_m * self.tile_m // WARP_ROWS * ceil_div(n, 8)

    @property
    def out_bytes(self) -> int:
        return self.form.out_bytes

    @property
    def columns(self) -> int:
        """How many columns of a tile one block writes."""
        return self.tile_n // max(1, self.split_k)

    @cached_property
    def chunk(self) -> int:
        """How many columns the epilogue works through at a time."""
        return gcd(self.columns, _LOOPED_CHUNK if self.loops_over_chunks else 64, max(8, ROW_BYTES // self.out_bytes))

    @cached_property
    def loops_over_chunks(self) -> bool:
        """Whether the epilogue is a true loop. Unrolled, a long one would not fit the cache of instructions."""
        elements = self.slabs * self.columns // 2  # of one thread
        is_long = elements > _LOOPED_CHUNK and elements * self.epilogue.cost > MOST_UNROLLED_INSTRUCTIONS
        return is_long and self.spare_registers >= _LOOPED_CHUNK // 2 + 2 * self.epilogue.registers(_LOOPED_CHUNK)

    @cached_property
    def is_staged(self) -> bool:
        """Whether results leave through shared memory and TMA. If not, each thread stores its own."""
        addressable = self.form.out is not None and self.rows.is_divisible
        return addressable and self.split_k == 1 and self.chunk * self.out_bytes >= 32

    @property
    def _suits_rowwise_stores(self) -> bool:
        """Whether a warp should store whole rows from shared memory, because no two results make an aligned pair."""
        store = self.epilogue.store
        is_unaligned = store.across == 1 and store.column_step == 1 and self.out_bytes == 2
        return is_unaligned and self.split_k == 1 and self.chunk >= 32 and self.spare_registers >= self.chunk // 2

    @property
    def keeps_b(self) -> bool:
        """Whether B is loaded only on the ring's first lap, because every lap would bring the same."""
        is_the_same = self.units[1] == 1 and not self.form.b_has_batches and self.split_k == 1
        return is_the_same and self.stages % self.form.k_steps == 0

    @property
    def stage_bytes(self) -> int:
        return (self.tile_m + self.tile_n) * ROW_BYTES

    @property
    def _buffer_bytes(self) -> int:
        """The bytes of one staging buffer for each consumer warp."""
        return 4 * self.warpgroups * WARP_ROWS * self.chunk * self.out_bytes

    @cached_property
    def staging_buffers(self) -> int:
        """How many staging buffers each warp has: as many as the stages leave room for."""
        room = self.target.max_shared_bytes - self._ring_bytes
        if not self.is_staged:
            return int(self._suits_rowwise_stores and room >= self._buffer_bytes)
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
        staging = self._buffer_bytes if self.staging_buffers else 0
        return self._ring_bytes + self.stage_bytes + staging <= self.target.max_shared_bytes

    @property
    def spare_registers(self) -> int:
        sums = (self.slabs + self.form.wgmma.promotes) * self.tile_n // 2
        temporaries = min(16, self.epilogue.cost // 2) + 8 * self.epilogue.streams
        return _REGISTERS[self.warpgroups] - _WORKING_REGISTERS - sums - temporaries

    @property
    def chunks_ahead(self) -> int:
        """How many chunks of the epilogue's inputs are loaded into registers before they are needed."""
        if self.loops_over_chunks:
            return 1
        chunks = self.slabs * self.columns // self.chunk
        registers = self.epilogue.registers(self.chunk)
        if not registers:
            return chunks
        # Without a whole matrix among them they are in cache, and a second slab's would only make ptxas spill.
        return min(chunks if self.epilogue.streams else chunks // self.slabs, self.spare_registers // registers)

    def check(self) -> bool | Declined:
        return self.check_tile() and self.check_stages()

    def check_tile(self) -> bool | Declined:
        """The part of `check` on which `stages` and `raster` have no bearing."""
        form = self.form
        if self.pingpong and (self.tile_m > 128 or self.split_k != 1):
            return Declined("a ping-pong consumer holds a whole tile, of at most 128 rows")
        if self.splits_in_cluster and self.cluster_size > self.split_k:
            return Declined("a cluster either splits a tile or shares loads")
        if self.tile_n % (8 * self.cluster_m if form.b_along_k else 64):
            return Declined("B's share of the tile is not whole swizzle patterns")
        if self.warpgroups == 3 and self.tile_n > 192:
            return Declined("one instruction must fit the 128 registers that each of 512 threads starts with")
        if form.product.diagonal > 1 and self.tile_n != form.extents[2]:
            return Declined("a tile has to be as wide as the merged groups")
        if self.tile_n % (8 * max(1, self.split_k)) or self.split_k > smallest(form.k_steps):
            return Declined("the tile cannot be split that many ways")
        if form.rows(self.tile_m) is None or not (self.cluster_n == 1 or self.rows.is_divisible):
            return Declined("no box of pixels suits the tile, or the blocks that share it")
        if self.split_k != 1 and (self.shares < 2 or form.mean_k_steps != form.k_steps):
            return Declined("the sum is too short or too uneven to be split, or the card is full without that")
        if self.spare_registers < self.epilogue.registers(self.chunk):
            return Declined("the tile and the epilogue's inputs do not fit the registers")
        if largest(form.out_elements) >= MAX_ELEMENTS and not self.is_staged:
            return Declined("the output has more elements than an index of 32 bits reaches")
        return True

    def check_stages(self) -> bool | Declined:
        if self.splits_in_cluster and 4 * self.tile_m * self.tile_n > self.stages * self.stage_bytes:
            return Declined("the partial sums do not fit the stages, through which they are exchanged")
        if self.shared_bytes > self.target.max_shared_bytes:
            return Declined(f"needs {self.shared_bytes} bytes of shared memory of {self.target.max_shared_bytes}")
        return True
