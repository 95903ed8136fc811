// A consumer warpgroup of the Hopper kernel, which owns 64 rows of each tile.
//
// Each step starts two products: the queries by the next block of keys, and the weights of the last block by its
// values. The softmax of the first runs while the tensor cores work on the second. The steps run on from one tile into
// the next, so the tensor cores stay busy even where a tile has a single block.

constexpr int DEPTH_STEPS = ceil_div(DEPTH, 16);

struct Consumer {
  Queues& queues;
  const int warp;  // among all the consumers
  Softmax softmax;
  unsigned queries[QUERIES_IN_REGISTERS ? 4 * DEPTH_STEPS : 1];
  float scores[TILE_KEYS / 2], factors[2];
  unsigned weights[TILE_KEYS / 4];
  float sums[COLUMNS / 2 + 4 * TOTALS_BY_PRODUCT];

  DEVICE Consumer(Queues& queues, int warp) : queues(queues), warp(warp) {}

  DEVICE void run(const Inputs& in, Out* out) {
    if (warp / 4 == CONSUMERS - 1) pass_turn();
    Tile tile = queues.next_tile();
    start_tile(in, tile);
    queues.k.await_contents();
    start_scores();
    finish_scores<0, true>(tile, tile.start());
    weigh(in, tile, tile.start());
    round_weights(scores, weights);
    queues.v.await_contents();

    while (true) {
      bool has_sums = false;
#pragma unroll 1
      for (int key = tile.start() + TILE_KEYS; key < tile.end; key += TILE_KEYS, has_sums = true)
        if (__builtin_expect(step<false>(in, tile, key, has_sums), false)) rescale(sums, factors);

      const Tile finished = tile;
      float totals[2];
      if (!TOTALS_BY_PRODUCT) softmax.totals(totals);
      if (!QUERIES_IN_REGISTERS && Q_STAGES > 1) queues.q.release();
      tile = queues.next_tile();
      if (tile.batch < 0) {
        begin_products();
        start_sums(has_sums);
        await_products<0>(sums);
        write(in, out, finished, totals);
        break;
      }
      start_tile(in, tile);
      step<true>(in, tile, tile.start(), has_sums);
      write(in, out, finished, totals);
    }
    if (warp / 4 == 0) await_turn();  // takes the last turn that was passed, so that no barrier is left half full
  }

 private:
  // Returns whether the sums have to be rescaled before the next step. The values of the last block have arrived.
  template <bool IS_FIRST> DEVICE bool step(const Inputs& in, const Tile& tile, int key, bool has_sums) {
    const auto next_values = queues.v.at_slot_of(queues.k);
    queues.k.await_contents();
    await_turn();
    start_scores();
    if (PASSES_EARLY) pass_turn();
    start_sums(has_sums);
    if (!PASSES_EARLY) pass_turn();
    finish_scores<1, IS_FIRST>(tile, key);
    const bool has_risen = weigh(in, tile, key);

    // Left alone, the compilers move the exponentials after the wait for the sums, and nothing overlaps. The empty
    // statements stop one of them. ptxas moves little across a loop, such as the wait for the next values.
#pragma unroll
    for (float& weight : scores) asm volatile("" : "+f"(weight)::"memory");
    if (!TOTALS_BY_PRODUCT) asm volatile("" : "+f"(softmax.total[0]), "+f"(softmax.total[1])::"memory");
    next_values.await_contents();
    await_products<0>(sums);
    queues.v.release();
    queues.v = next_values;
    round_weights(scores, weights);
    return has_risen;
  }

  // A warp past the last row leaves the arithmetic units to the others.
  DEVICE bool weigh(const Inputs& in, const Tile& tile, int key) {
    if (!ROWS_FILL_TILES && !__any_sync(ALL_LANES, tile.has_row(16 * warp))) return false;
    const bool has_risen = softmax.score(in, tile, key, scores, factors);
    softmax.weigh<!TOTALS_BY_PRODUCT>(scores);
    return has_risen;
  }

  DEVICE void write(const Inputs& in, Out* out, const Tile& tile, float (&totals)[2]) const {
    if constexpr (TOTALS_BY_PRODUCT) totals[0] = sums[COLUMNS / 2], totals[1] = sums[COLUMNS / 2 + 2];
    write_rows(in, out, tile, 16 * warp, sums, totals);
  }

  // With turns, the warpgroups start their products one after the other, so one's softmax meets another's products.
  DEVICE void await_turn() const {
    if (TAKES_TURNS) asm volatile("bar.sync %0, 256;" ::"r"(1 + warp / 4) : "memory");
  }
  DEVICE void pass_turn() const {
    if (TAKES_TURNS) asm volatile("bar.arrive %0, 256;" ::"r"(1 + (warp / 4 + 1) % CONSUMERS) : "memory");
  }

  DEVICE void start_tile(const Inputs& in, const Tile& tile) {
    softmax.start(in, tile, 16 * warp);
    queues.q.await_contents();
    if constexpr (QUERIES_IN_REGISTERS) {
      const unsigned lane = threadIdx.x % 32, line = queues.q.address() + (16 * warp + lane % 16) * LINE_BYTES;
#pragma unroll
      for (int step = 0; step < DEPTH_STEPS; ++step) {
        const unsigned piece = (step % 4 * 2 + lane / 16) ^ (lane % 8);
        unsigned* const part = queries + 4 * step;
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(part[0]), "=r"(part[1]), "=r"(part[2]), "=r"(part[3])
                     : "r"(line + step / 4 * Q_PANEL_BYTES + 16 * piece) : "memory");
      }
    }
  }

  DEVICE void start_scores() {
    begin_products();
#pragma unroll
    for (int step = 0; step < DEPTH_STEPS; ++step) {
      const uint64_t keys = describe(queues.k.address(), 16) + (step / 4 * KEY_PANEL_BYTES + step % 4 * 32) / 16;
      multiply_by_keys(scores, queries_at<QUERIES_IN_REGISTERS>(step), keys, step > 0);
    }
    commit_products();
  }

  template <bool IN_REGISTERS> DEVICE auto queries_at(int step) const {
    if constexpr (IN_REGISTERS) {
      return queries + 4 * step;
    } else {
      const unsigned own = queues.q.address() + warp / 4 * 64 * LINE_BYTES;
      return describe(own, 16) + (step / 4 * Q_PANEL_BYTES + step % 4 * 32) / 16;
    }
  }

  // Queries in registers leave their slot at once. In a single slot, they leave it as early as they can.
  template <int PENDING, bool IS_FIRST> DEVICE void finish_scores(const Tile& tile, int key) {
    await_products<PENDING>(scores);
    queues.k.release();
    if (QUERIES_IN_REGISTERS ? IS_FIRST : Q_STAGES == 1 && key + TILE_KEYS >= tile.end) queues.q.release();
  }

  // With TOTALS_BY_PRODUCT, the values fill one panel, and the next is always the same 16 lines of ones. So the tensor
  // cores add up the weights, in eight further columns.
  DEVICE void start_sums(bool adds) {
    const unsigned block = queues.v.address();
    const uint64_t first = describe(block, TOTALS_BY_PRODUCT ? queues.ones - block : KEY_PANEL_BYTES);
    constexpr int64_t ADVANCE = 16 * LINE_BYTES / 16 * (TOTALS_BY_PRODUCT ? 1 - (1 << 16) : 1);  // by 16 lines
#pragma unroll
    for (int step = 0; step < TILE_KEYS / 16; ++step)
      multiply_by_values(sums, weights + 4 * step, first + step * ADVANCE, adds || step > 0);
    commit_products();
  }
};

DEVICE void run(void* shared, const void* q, const void* k, const void* v, void* out, Inputs in) {
  Queues queues(shared);
  const int warp = uniform(threadIdx.x / 32);
  if (threadIdx.x == 0) queues.create();
  if (TOTALS_BY_PRODUCT && warp >= 4 && warp < 8) queues.fill_ones();
  if (threadIdx.x % 32 == 0 && warp >= 1 && warp <= 3)
    asm volatile("prefetch.tensormap [%0];" ::"l"(warp == 1 ? q : warp == 2 ? k : v) : "memory");
  admit_later_kernels();
  __syncthreads();

  // Registers move from the producers to the consumers. ptxas allows that only between the branches of one if.
  if (warp < 4) {
    if constexpr (CONSUMERS > 1) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(PRODUCER_REGISTERS));
    in.await_contents();
    produce(queues, warp, in, q, k, v);
  } else {
    if constexpr (CONSUMERS > 1) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(CONSUMER_REGISTERS));
    in.await_contents();
    Consumer(queues, warp - 4).run(in, static_cast<Out*>(out));
  }
}
