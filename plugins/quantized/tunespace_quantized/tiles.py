"""How all of the plugin's kernels cut a product into tiles."""

from tunespace.api import Declined
from tunespace.kit import Config, largest
from tunespace_quantized.problem import Problem, ceil_div

_MOST_SPREAD = 1.25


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
        """A few more tiles than are needed, if that fills all multiprocessors alike.

        A kernel starts while the one before it runs. Its blocks would pile up on a multiprocessor that was left free.
        """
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

    def is_worth_trying(self) -> bool | Declined:
        has_a_twin = not self.spreads and self._spread_column_tiles == self._fewest_column_tiles
        return not has_a_twin or Declined("spreading changes nothing")
