// One thread keeps the ring full, running ahead of the consumers from one tile into the next.

// Blocks that share an operand each load a part of its tile, for all of them.
template <class Operand>
DEVICE void load_tile(const void* map, unsigned to, unsigned barrier, int batch, int row, int k) {
  const int part = cluster_rank() % Operand::BLOCKS;
  if constexpr (Operand::ALONG_K) {
    constexpr int ROWS = Operand::ROWS / Operand::BLOCKS;
    Operand::load(map, to + part * ROWS * LINE, barrier, batch, row + part * ROWS, k);
  } else {  // a line is 64 rows at one k, so a slab is a box of its own
    constexpr int LINES = TILE_K / Operand::BLOCKS;
#pragma unroll
    for (int slab = 0; slab < Operand::ROWS / 64; ++slab)
      Operand::load(map, to + slab * SLAB_BYTES + part * LINES * LINE, barrier, batch, row + slab * 64, k + part * LINES);
  }
}

DEVICE void produce(const Shared& shared, const void* a, const void* b) {
  Cursor at;
  for (int unit = first_unit(); unit < UNITS; unit += CLUSTERS) {
    const Tile tile = tile_of(unit);
#pragma unroll 1
    for (int step = first_step(); step < end_step(); ++step, at.advance()) {
      const unsigned full = shared.full(at.stage);
      barrier_wait(shared.empty(at.stage), at.parity ^ 1);
      barrier_expect(full, STAGE_BYTES);
      load_tile<OperandA>(a, shared.a(at.stage), full, tile.batch, tile.row, step * TILE_K);
      load_tile<OperandB>(b, shared.b(at.stage), full, tile.batch, tile.column, step * TILE_K);
    }
  }
}
