"""One setting of the knobs, and how long it should take."""

from dataclasses import dataclass
from functools import cached_property
from itertools import product
from math import ceil, prod

from tunespace.api import Declined
from tunespace.kit import Config, ir, size_of
from tunespace_cpu_tiling.conv.blocking import Blocking, cut_for
from tunespace_cpu_tiling.conv.copies import panel_shape
from tunespace_cpu_tiling.conv.problem import Phases
from tunespace_cpu_tiling.nests.flattening import LARGEST
from tunespace_cpu_tiling.registers import lanes_of

_MOST_ROWS = 16
_MOST_SCRATCH_BYTES = 8 << 20
_L1_BYTES, _L2_BYTES = 24 << 10, 640 << 10  # what a core can count on keeping, for each 64 bytes of its vectors

# The cost model's figures, in cycles unless they say otherwise. They were fitted to timings on an x86 core.
_PER_CYCLE = 2  # multiply-adds that start in a cycle, and also loads
_SUM_LATENCY = 4.0
_PER_LOAD = 0.06  # even where the multiply-adds are the limit
_PER_L2_VECTOR = 0.3  # of the weight, if its panel does not stay in the L1 cache
_PER_LOOP = 8
_PER_TASK = 300
_PER_COPIED_VECTOR = 3.0
_BYTES_PER_CYCLE = 6  # from beyond the L2 cache
_UNEVEN = 0.1  # the share of a task for which the other threads wait at the end, since cores differ in speed
_UNHIDDEN = 0.2  # the share of a fetch that costs time although it runs beside the arithmetic


@dataclass(frozen=True)
class ConvConfig(Config[Phases]):
    vectors: int
    """The width of the tile of sums, in vector registers. The tile has as many pixels as the other registers hold."""
    pixels: int
    """The most pixels in a task."""
    splits: int
    """Into how many blocks the output channels are cut. The tasks of each block copy the image anew."""
    depth: int
    """Input channels in a chunk."""
    copy: bool
    """Whether a task copies its part of the image, or reads it where it lies."""

    @cached_property
    def blockings(self) -> list[Blocking]:
        rows = min(_MOST_ROWS, (self.target.registers - self.vectors - 1) // self.vectors)
        return [
            Blocking(
                conv,
                lanes_of(conv.dtype, self.target),
                self.vectors,
                rows,
                *cut_for(conv.pixels, self.pixels),
                self.splits,
                self.depth,
                self.copy or not conv.is_plain,  # the smaller sizes of a range may read padding that its end does not
            )
            for conv in self.problem.phases
        ]

    def check(self) -> bool | Declined:
        blocking = self.blockings[0]
        if blocking.rows < 1:
            return Declined("the tile does not fit the registers")
        if blocking.width - blocking.lanes >= blocking.conv.outputs.extent or self.splits > blocking.all_panels:
            return Declined("the block is larger than the problem")
        if not self.copy and not all(conv.is_plain for conv in self.problem.phases):
            return Declined("an image that is padded or computed on has to be copied")
        if prod(panel_shape(self.blockings)) >= LARGEST:
            return Declined("the packed weight is too large for 32-bit offsets")
        scratch = ir.bytes_of(blocking.conv.dtype) * (prod(blocking.sums_shape) + prod(blocking.copy_shape))
        return scratch <= _MOST_SCRATCH_BYTES or Declined("a task's buffers would be larger than any cache")

    def cost(self) -> float:
        """Cycles of the busiest core."""
        cores = self.target.cores
        waiting = _UNEVEN * (cores > 1)
        return sum((ceil(each.tasks / cores) + waiting) * self._task_cost(each) for each in self.blockings)

    def _task_cost(self, blocking: Blocking) -> float:
        conv, size = blocking.conv, ir.bytes_of(blocking.conv.dtype)
        panel = prod(blocking.steps.values()) * blocking.width * size
        image = prod(blocking.copy_shape) * size
        results = prod(blocking.pixels.values()) * blocking.panels * blocking.width * size
        weights = panel * blocking.panels * blocking.chunks
        compute = blocking.panels * blocking.chunks * self._panel_cost(blocking, panel)
        compute *= 1 + _UNHIDDEN * max(0, (image + results + 2 * panel) / _L2_BYTES - 1)
        stays = weights + image + 3 * results <= _L2_BYTES
        reuses = min(blocking.tasks // blocking.blocks // size_of(conv.stack), ceil(blocking.tasks / self.target.cores))
        fetch = weights / (reuses if stays else 1) / _BYTES_PER_CYCLE
        vectors = blocking.chunks * image / (blocking.lanes * size)
        reading = blocking.chunks * image / _BYTES_PER_CYCLE * (2 * _UNHIDDEN if blocking.splits == 1 else 1)
        copying = vectors * _PER_COPIED_VECTOR if self.copy else self._in_place_share(blocking) * compute
        finishing = results / _BYTES_PER_CYCLE * (_UNHIDDEN if blocking.splits == 1 else 1)
        return max(compute, fetch) + _UNHIDDEN * fetch + reading + copying + finishing + _PER_TASK

    def _panel_cost(self, blocking: Blocking, panel_bytes: int) -> float:
        *outer, inner = blocking.steps.values()
        total = 0.0
        for parts in product(*blocking.tile_parts.values()):
            rows, times = map(prod, zip(*parts, strict=True))
            sums, loads = rows * self.vectors, rows + self.vectors
            step = max(sums / _PER_CYCLE, loads / _PER_CYCLE, _SUM_LATENCY) + _PER_LOAD * loads
            step += _PER_L2_VECTOR * self.vectors * (panel_bytes > _L1_BYTES)
            total += times * (prod(outer) * (inner * step + _PER_LOOP) + 2 * sums + _PER_LOOP)
        return total

    @staticmethod
    def _in_place_share(blocking: Blocking) -> float:
        """The share of time that is lost to cache misses where the image is read in place."""
        conv, size = blocking.conv, ir.bytes_of(blocking.conv.dtype)
        if abs(conv.layout[conv.loops[-1]]) != 1:
            return 0.5
        return 0.3 if conv.layout[conv.pixels[-1]] * size % 2048 == 0 and blocking.rows > 6 else 0.01
