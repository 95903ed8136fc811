// Which tiles a block computes. Cluster c takes units c, c + CLUSTERS, c + 2 * CLUSTERS, and so on.

constexpr int UNITS = BATCHES * UNITS_M * UNITS_N;

struct Tile {
  int batch, row, column;
};

DEVICE int first_unit() { return blockIdx.x / (SHARERS * SPLIT_K); }
DEVICE int cluster_rank() { return blockIdx.x % (SHARERS * SPLIT_K); }
DEVICE int cluster_row() { return blockIdx.x % CLUSTER_M; }
DEVICE int cluster_column() { return blockIdx.x / CLUSTER_M % CLUSTER_N; }

// Units go down a band of RASTER rows, then across it, so that those in flight share operands in L2.
// Every other band goes back the way that the last one came, and finds its columns still there.
DEVICE Tile tile_of(unsigned unit) {
  constexpr unsigned BAND = RASTER * UNITS_N, LAST_HEIGHT = UNITS_M % RASTER ? UNITS_M % RASTER : RASTER;
  const unsigned batch = unit / (UNITS_M * UNITS_N), inside = unit % (UNITS_M * UNITS_N);
  const unsigned band = inside / BAND, place = inside % BAND;
  const bool is_full = band < UNITS_M / RASTER;
  const unsigned m = band * RASTER + (is_full ? place % RASTER : place % LAST_HEIGHT);
  const unsigned across = is_full ? place / RASTER : place / LAST_HEIGHT;
  const unsigned n = band % 2 ? UNITS_N - 1 - across : across;
  return {int(batch), int(m * CLUSTER_M + cluster_row()) * TILE_M, int(n * CLUSTER_N + cluster_column()) * TILE_N};
}

// The steps of K that this block sums.
DEVICE int first_step() { return SPLIT_K > 1 ? cluster_rank() * K_STEPS / SPLIT_K : 0; }
DEVICE int end_step() { return SPLIT_K > 1 ? (cluster_rank() + 1) * K_STEPS / SPLIT_K : K_STEPS; }
