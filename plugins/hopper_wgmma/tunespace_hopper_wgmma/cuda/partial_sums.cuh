// The workspace of a sum that is split across the card. A piece is 16 rows by 8 columns of one share's partial sums,
// in the order in which a warp's threads hold them.

DEVICE int pieces_down() { return units_down() * CLUSTER_M * TILE_M / 16; }
DEVICE int pieces_across() { return (column_count() + 7) / 8; }
DEVICE int piece_count() { return batch_count() * pieces_down() * pieces_across(); }

struct alignas(16) Four {
  Sum at[4];
};

DEVICE Four* partial_sums(void* workspace, int share, int piece) {
  return static_cast<Four*>(workspace) + (share * piece_count() + piece) * 32 + threadIdx.x % 32;
}
