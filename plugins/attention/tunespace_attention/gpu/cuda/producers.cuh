// The first warpgroup of the Hopper kernel. One warp plans the block's tiles, and three load Q, K and V by TMA.
// Past a tensor's edges, TMA brings zeros.

// True in one lane. The whole warp waits together: a lane that waited alone would spin, and slow a consumer down.
DEVICE bool is_elected() {
  unsigned elected;
  asm volatile("{ .reg .pred one; elect.sync _|one, 0xffffffff; selp.b32 %0, 1, 0, one; }" : "=r"(elected));
  return elected;
}

// Blocks take tiles in waves, forwards and backwards in turn, so that each gets long and short ones alike.
DEVICE void plan_tiles(Queues& queues, const Inputs& in) {
  for (int wave = 0;; ++wave) {
    const int index = wave * int(gridDim.x) + (wave % 2 ? int(gridDim.x) - 1 - blockIdx.x : blockIdx.x);
    Tile tile = {-1};
    if (index < tile_count()) {
      tile.locate(index);
      tile.find_keys(in);
      tile.trim_keys(in);
    }
    queues.tiles.await_room();
    if (is_elected()) {
      queues.tile_slot() = tile;
      queues.tiles.announce_stored();
    }
    queues.tiles.advance();
    if (index >= tile_count()) return;
  }
}

// Every tensor map has the dimensions (column, head, row, rest). The last counts in units, such as Q_UNIT elements.
template <int PANELS, int PANEL_BYTES, class Queue> DEVICE void load(Queue& queue, const void* map, int row, int rest) {
  queue.await_room();
  if (is_elected()) {
    queue.announce_copies();
#pragma unroll
    for (int panel = 0; panel < PANELS; ++panel)
      asm volatile(
          "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
          " [%0], [%1, {%3, 0, %4, %5}], [%2];"
          ::"r"(queue.address() + panel * PANEL_BYTES), "l"(map), "r"(queue.full_barrier()),
          "r"(panel * PANEL_COLUMNS), "r"(row), "r"(rest) : "memory");
  }
  queue.advance();
}

DEVICE void load_queries(Queues& queues, const void* map) {
  for (Tile tile = queues.next_tile(); tile.batch >= 0; tile = queues.next_tile()) {
    const int rest = q_offset({tile.batch, tile.first_head, 0}) / Q_UNIT;
    load<DEPTH_PANELS, Q_PANEL_BYTES>(queues.q, map, tile.first_row / PACKED, rest);
  }
}

// A tile without keys still gets one block of them, which is masked whole.
template <int PANELS, class Queue, class Rest>
DEVICE void load_blocks(Queues& queues, Queue& queue, const void* map, Rest rest_of) {
  for (Tile tile = queues.next_tile(); tile.batch >= 0; tile = queues.next_tile()) {
    const int rest = rest_of(Place{tile.batch, 0, 0});
    int key = tile.start();
#pragma unroll 1
    do load<PANELS, KEY_PANEL_BYTES>(queue, map, key, rest);
    while ((key += TILE_KEYS) < tile.end);
  }
}

DEVICE void produce(Queues& queues, int warp, const Inputs& in, const void* q, const void* k, const void* v) {
  if (warp == 0) plan_tiles(queues, in);
  else if (warp == 1) load_queries(queues, q);
  else if (warp == 2) load_blocks<DEPTH_PANELS>(queues, queues.k, k, [](Place at) { return k_offset(at) / K_UNIT; });
  else load_blocks<VALUE_PANELS>(queues, queues.v, v, [](Place at) { return v_offset(at) / V_UNIT; });
}
