// A consumer warpgroup when blocks all over the card each sum a part of K for one tile. It only stores its sums.

DEVICE void consume(const Shared& shared, int consumer, int warp, void* workspace, const Inputs&) {
  const Tile tile = tile_of(first_unit());
  Cursor at;
  Slab sums[SLABS];
  sum_tile(sums, shared, at, consumer * SLABS, steps_of(tile), [] {});
#pragma unroll
  for (int slab = 0; slab < SLABS; ++slab) {
    const int down = tile.batch * pieces_down() + tile.row / 16 + 4 * (consumer * SLABS + slab) + warp;
#pragma unroll
    for (int group = 0; group < TILE_N / 8; ++group) {
      const int across = tile.column / 8 + group;
      const Sum* four = sums[slab] + 4 * group;
      if (across < pieces_across())
        *partial_sums(workspace, share(), down * pieces_across() + across) = {four[0], four[1], four[2], four[3]};
    }
  }
}
