// Which tiles a block computes. Of n clusters, cluster c takes units c, c + n, c + 2 * n, and so on.

DEVICE int unit_count() { return batch_count() * units_down() * units_across(); }
DEVICE int first_unit() { return blockIdx.x / (SHARERS * SHARES); }
DEVICE int share() { return blockIdx.x / SHARERS % SHARES; }
DEVICE int cluster_row() { return blockIdx.x % CLUSTER_M; }
DEVICE int cluster_column() { return blockIdx.x / CLUSTER_M % CLUSTER_N; }

// Units go down a band of RASTER rows, then across it, so that those in flight share operands in L2.
// Every other band goes back the way that the last one came, and finds its columns still there.
DEVICE Tile tile_of(unsigned unit) {
  const unsigned band_units = RASTER * units_across(), last_height = (units_down() - 1) % RASTER + 1;
  // The phases of one box of pixels run together, since they read the same pixels and write interleaved ones. They
  // may differ in length, so each round of the clusters turns them by one.
  const unsigned box = unit / PHASES, phase = (unit + box * PHASES / cluster_count()) % PHASES;
  const unsigned each = units_down() * units_across(), outer = batch_count() == PHASES ? 0 : box / each;
  const unsigned batch = outer * PHASES + phase, inside = box - outer * each;
  const unsigned band = inside / band_units, place = inside % band_units;
  const bool is_full = band < units_down() / RASTER;
  const unsigned m = band * RASTER + (is_full ? place % RASTER : place % last_height);
  const unsigned across = is_full ? place / RASTER : place / last_height;
  const unsigned n = band % 2 ? units_across() - 1 - across : across;
  return {int(batch), int(m * CLUSTER_M + cluster_row()) * TILE_M, int(n * CLUSTER_N + cluster_column()) * TILE_N};
}

// The steps of K that this block sums.
DEVICE int first_step() { return share() * step_count() / SHARES; }
DEVICE int end_step() { return (share() + 1) * step_count() / SHARES; }
DEVICE int steps_of(const Tile& tile) { return SHARES > 1 ? end_step() - first_step() : steps_of_phase(tile.batch); }
