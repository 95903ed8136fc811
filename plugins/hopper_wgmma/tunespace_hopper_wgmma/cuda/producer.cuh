// One thread keeps the ring full, running ahead of the consumers from one tile into the next.

// Blocks that share an operand each load one `part` of its tile, for all of them. `visit` gets each box of
// that part: its offset in the tile's shared memory, its first row, and its first k.
template <class Operand, class Visit> DEVICE void for_each_box(int part, int row, int step, Visit visit) {
  if constexpr (Operand::ALONG_K) {
    constexpr int ROWS = Operand::ROWS / Operand::BLOCKS;
    visit(part * ROWS * LINE, row + part * ROWS, step * TILE_K);
  } else {  // a line is 64 rows at one k, so a slab is a box of its own
    constexpr int LINES = TILE_K / Operand::BLOCKS;
#pragma unroll
    for (int slab = 0; slab < Operand::ROWS / 64; ++slab)
      visit(slab * SLAB_BYTES + part * LINES * LINE, row + slab * 64, step * TILE_K + part * LINES);
  }
}

DEVICE void produce(const Shared& shared, const void* a, const void* b) {
  // The blocks of this one's row in the cluster need the same A, and those of its column the same B.
  constexpr int COLUMN_MASK = (1 << CLUSTER_M) - 1, ROW_MASK = ((1 << SHARERS) - 1) / COLUMN_MASK;
  const int a_mask = ROW_MASK << cluster_row(), b_mask = COLUMN_MASK << cluster_column() * CLUSTER_M;
  Cursor at;
  bool is_first_lap = true;
  for (int unit = first_unit(); unit < unit_count(); unit += cluster_count()) {
    const Tile tile = tile_of(unit);
#pragma unroll 1
    for (int step = first_step(); step < end_step(); ++step) {
      if (!has_tap(tile.batch, step * TILE_K)) continue;
      const unsigned full = shared.full(at.stage);
      barrier_wait(shared.empty(at.stage), at.parity ^ 1);
      const bool loads_b = !KEEPS_B || is_first_lap;
      barrier_expect(full, loads_b ? LOADED_BYTES : LOADED_BYTES - TILE_N * LINE);
      for_each_box<OperandA>(cluster_column(), tile.row, step, [&](int offset, int row, int k) {
        load_a(a, shared.a(at.stage) + offset, full, a_mask, tile.batch, row, k);
      });
      if (loads_b)
        for_each_box<OperandB>(cluster_row(), tile.column, step, [&](int offset, int row, int k) {
          load_b(b, shared.b(at.stage) + offset, full, b_mask, tile.batch, row, k);
        });
      at.advance();
      is_first_lap = is_first_lap && at.stage > 0;
    }
  }
  // A block must outlive the others' arrivals on its barriers. Meeting them at the end would not do: a relaxed
  // meeting can overtake an arrival.
  if constexpr (SHARERS > 1)
    for (int stage = 0; stage < STAGES; ++stage, at.advance()) barrier_wait(shared.empty(at.stage), at.parity ^ 1);
}
