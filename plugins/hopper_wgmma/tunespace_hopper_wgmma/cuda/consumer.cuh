// A consumer warpgroup's life: sum a tile, write it, take the next.
//
// Cooperative consumers each take some rows of every tile. Ping-pong consumers take whole tiles in turn,
// and signal each other so that only one multiplies at a time, in the order in which the ring was filled.

DEVICE void consume(const Shared& shared, int consumer, int warp, void* destination, const Inputs& inputs) {
  constexpr int TURN = 1;  // the first of two named barriers; 0 is __syncthreads's
  const int first_slab = PINGPONG ? 0 : consumer * SLABS;
  Output output(destination, shared.staging(4 * consumer + warp));
  Cursor at;
  if (PINGPONG && consumer == 1) at.skip(steps_of(tile_of(first_unit())));
  const int first = first_unit() + (PINGPONG ? consumer * cluster_count() : 0);
  for (int unit = first; unit < unit_count(); unit += (1 + PINGPONG) * cluster_count()) {
    const Tile tile = tile_of(unit);
    Epilogue epilogue(inputs, {tile.batch, tile.row + 64 * first_slab + 16 * warp, tile.column});
    if (PINGPONG && unit >= cluster_count()) await_signal(TURN + consumer);
    Slab sums[SLABS];
    sum_tile(sums, shared, at, first_slab, steps_of(tile), [&] {
      if (PINGPONG && unit + cluster_count() < unit_count()) send_signal(TURN + 1 - consumer);
    });
    if (PINGPONG) at.skip(steps_of(tile_of(unit + cluster_count())));
    epilogue.write(sums, output);
  }
  output.close();
}
