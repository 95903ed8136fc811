// In a matrix product, a tile's rows are the output's.

constexpr bool ROWS_ARE_WHOLE = M % (TILE_M * CLUSTER_M) == 0;

// -1 beyond the edge.
DEVICE int output_row(int row) { return ROWS_ARE_WHOLE || row < M ? row : -1; }
