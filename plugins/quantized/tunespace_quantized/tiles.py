"""How all of the plugin's kernels cut a product into tiles."""

from tunespace.api import Declined
from tunespace.kit import Config, largest
from tunespace_quantized.problem import Problem, ceil_div

_MOST_SPREAD = 1.25
_FIRST_WITH_EARLY_STARTS = 90


class TiledConfig(Config[Problem]):
    """Each subclass lists these among its own knobs, since the knobs' order decides between settings of equal cost."""

    tile_rows: int
    splits: int
    """Blocks of a cluster that share the depth."""
    spreads: bool
    """Whether the columns are cut into a few more tiles, so that every multiprocessor gets as many."""

    @property
    def tile_columns(self) -> int:
        raise NotImplementedError

    @property
    def _fewest_column_tiles(self) -> int:
        return ceil_div(self.problem.gemm.column.extent, self.tile_columns)

    @property
    def _spread_column_tiles(self) -> int:
        """A few more tiles than are needed, if that fills all multiprocessors alike."""
        (rows, columns, _), cores, needed = self.problem.gemm.extents, self.target.cores, self._fewest_column_tiles
        blocks_for_each = ceil_div(largest(rows), self.tile_rows) * self.splits
        filling = ceil_div(needed * blocks_for_each, cores) * cores // blocks_for_each
        return filling if needed < filling <= min(_MOST_SPREAD * needed, columns // self.problem.granule) else needed

    @property
    def column_tiles(self) -> int:
        return self._spread_column_tiles if self.spreads else self._fewest_column_tiles

    @property
    def tiles(self) -> int:
        return ceil_div(self.problem.gemm.row.extent, self.tile_rows) * self.column_tiles

    @property
    def blocks(self) -> int:
        return self.tiles * self.splits

    @property
    def blocks_for_a_core(self) -> int:
        """The most that one multiprocessor gets, if they are dealt out evenly."""
        return ceil_div(largest(self.blocks), self.target.cores)

    @property
    def step_codes(self) -> int:
        """How much of the depth the kernel takes in one step."""
        raise NotImplementedError

    @property
    def steps(self) -> int:
        return ceil_div(self.problem.gemm.depth.extent, self.step_codes)

    @property
    def block_steps(self) -> int:
        """The most steps that a block takes."""
        return ceil_div(self.steps, self.splits)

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
        """What a block's terms take in shared memory."""
        return self.tile_columns * self.term_pitch * self.problem.term_bytes

    @property
    def constants(self) -> dict[str, int | bool]:
        """Those of the CUDA source."""
        names = ("tile_rows", "tile_columns", "column_tiles", "splits", "block_groups", "term_pitch")
        return {name.upper(): getattr(self, name) for name in names}

    def reserved(self, shared_bytes: int) -> int:
        """How much shared memory a block asks for: so much that no multiprocessor has room for more than its share.

        A kernel starts while those before it run, and its blocks go wherever there is room just then. In a model they
        would pile up on some multiprocessors and leave others idle, which timing the kernel alone does not show.
        """
        if self.target.sm < _FIRST_WITH_EARLY_STARTS:
            return shared_bytes
        drivers = self.target.reserved_shared_bytes
        return max(shared_bytes, (self.target.max_shared_bytes + drivers) // (self.blocks_for_a_core + 1) - drivers + 1)

    def is_worth_trying(self) -> bool | Declined:
        has_a_twin = not self.spreads and self._spread_column_tiles == self._fewest_column_tiles
        return not has_a_twin or Declined("spreading changes nothing")
