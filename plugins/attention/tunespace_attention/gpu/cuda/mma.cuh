// The mma.sync kernel. A block takes one tile, or one split of its keys.
//
// ROW_WARPS warps share out the rows, FRAGMENTS times 16 each. Where there are too few rows for that, as in decoding,
// KEY_WARPS warps share out each block of keys, and merge their sums at the end.

constexpr int WARP_KEYS = TILE_KEYS / KEY_WARPS, SUMS = 8 * COLUMN_STEPS;

template <bool TRANSPOSED> DEVICE void load_matrices(unsigned (&to)[4], unsigned address) {
  if constexpr (TRANSPOSED)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(address) : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(address) : "memory");
}

// Adds the product of two 16 x 16 matrices to eight sums.
DEVICE void multiply(float* sums, const unsigned* left, const unsigned (&right)[4]) {
#pragma unroll
  for (int i = 0; i < 2; ++i)
    asm("mma.sync.aligned.m16n8k16.row.col.f32." ELEMENT "." ELEMENT ".f32"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[4 * i]), "+f"(sums[4 * i + 1]), "+f"(sums[4 * i + 2]), "+f"(sums[4 * i + 3])
        : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[2 * i]), "r"(right[2 * i + 1]));
}

struct Warp {
  const int lane = threadIdx.x % 32, number = uniform(threadIdx.x / 32);
  const int first_row = number % ROW_WARPS * 16 * FRAGMENTS, share = number / ROW_WARPS;
  Softmax softmax[FRAGMENTS];
  unsigned queries[FRAGMENTS][QUERIES_IN_REGISTERS ? DEPTH_STEPS : 1][4];
  float sums[FRAGMENTS][SUMS] = {};

  DEVICE void load_queries(unsigned memory, int step, int slot) {
#pragma unroll
    for (int f = 0; f < FRAGMENTS; ++f)
      load_matrices<false>(
          queries[f][slot], memory + (first_row + 16 * f + lane % 16) * Q_PITCH + lane / 16 * 16 + 32 * step);
  }

  DEVICE void multiply_by_keys(unsigned q, unsigned block, float (&scores)[FRAGMENTS][WARP_KEYS / 2]) {
    block += (share * WARP_KEYS + lane % 8 + lane / 16 * 8) * Q_PITCH + lane / 8 % 2 * 16;
#pragma unroll
    for (int step = 0; step < DEPTH_STEPS; ++step) {
      if (!QUERIES_IN_REGISTERS) load_queries(q, step, 0);
#pragma unroll
      for (int key = 0; key < WARP_KEYS; key += 16) {
        unsigned keys[4];
        load_matrices<false>(keys, block + key * Q_PITCH + 32 * step);
#pragma unroll
        for (int f = 0; f < FRAGMENTS; ++f)
          multiply(scores[f] + key / 2, queries[f][QUERIES_IN_REGISTERS * step], keys);
      }
    }
  }

  DEVICE void multiply_by_values(unsigned block, const unsigned (&weights)[FRAGMENTS][WARP_KEYS / 4]) {
    block += (share * WARP_KEYS + lane % 16) * V_PITCH + lane / 16 * 16;
#pragma unroll
    for (int key = 0; key < WARP_KEYS; key += 16)
#pragma unroll
      for (int step = 0; step < COLUMN_STEPS; ++step) {
        unsigned values[4];
        load_matrices<true>(values, block + key * V_PITCH + 32 * step);
#pragma unroll
        for (int f = 0; f < FRAGMENTS; ++f) multiply(sums[f] + 8 * step, weights[f] + key / 4, values);
      }
  }

  DEVICE void attend(const Inputs& in, const Tile& tile, int key, unsigned q, Ring& ring) {
    float scores[FRAGMENTS][WARP_KEYS / 2] = {};
    unsigned weights[FRAGMENTS][WARP_KEYS / 4];
    multiply_by_keys(q, ring.take<false>(), scores);
    const unsigned values = ring.take<true>();
#pragma unroll
    for (int f = 0; f < FRAGMENTS; ++f) {
      float factors[2];
      if (softmax[f].score(in, tile, key + share * WARP_KEYS, scores[f], factors)) rescale(sums[f], factors);
    }
    // With no branch from here on, the exponentials can go between the matrix instructions.
#pragma unroll
    for (int f = 0; f < FRAGMENTS; ++f) {
      softmax[f].weigh(scores[f]);
      round_weights(scores[f], weights[f]);
    }
    multiply_by_values(values, weights);
  }

  // The warps with the first share of the keys take in the others' sums. Each lane needs only the same lane's.
  DEVICE void merge_shares(float* shared) {
    static_assert(KEY_WARPS == 1 || FRAGMENTS == 1);
    const auto slot = [&](int warp, int i) -> float& {
      return shared[((warp - ROW_WARPS) * (SUMS + 4) + i) * 32 + lane];
    };
    Softmax& own = softmax[0];
    __syncthreads();
    if (share > 0) {
#pragma unroll
      for (int i = 0; i < SUMS + 4; ++i)
        slot(number, i) = i < SUMS ? sums[0][i] : i < SUMS + 2 ? own.peak[i % 2] : own.total[i % 2];
    }
    __syncthreads();
    if (share > 0) return;
#pragma unroll
    for (int other = 1; other < KEY_WARPS; ++other) {
      const int warp = number + other * ROW_WARPS;
      float ours[2], theirs[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float peak = fmaxf(own.peak[half], slot(warp, SUMS + half));
        ours[half] = rescaling(own.peak[half], peak), theirs[half] = rescaling(slot(warp, SUMS + half), peak);
        own.total[half] = own.total[half] * ours[half] + slot(warp, SUMS + 2 + half) * theirs[half];
        own.peak[half] = peak;
      }
#pragma unroll
      for (int i = 0; i < SUMS; ++i) sums[0][i] = sums[0][i] * ours[half_of(i)] + slot(warp, i) * theirs[half_of(i)];
    }
  }

  DEVICE void write_partial(void* workspace, const Tile& tile, int split, int f, const float (&totals)[2]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first_row + 16 * f + own_row(half);
      if (!tile.has_row(row)) continue;
      float2* const pairs = reinterpret_cast<float2*>(partial_of(workspace, tile.batch, tile.first_row + row, split));
#pragma unroll
      for (int group = 0; group < COLUMNS / 8; ++group)
        pairs[4 * group + lane % 4] = {sums[f][4 * group + 2 * half], sums[f][4 * group + 2 * half + 1]};
      if (lane % 4 == 0) pairs[COLUMNS / 2] = {softmax[f].peak[half], totals[half]};
    }
  }
};

// The splits share out the keys that the tile sees, so a short run-time length still keeps them all at work.
DEVICE void keep_split(Tile& tile, int split) {
  const int start = tile.start(), length = ceil_div(tile.end - start, 16 * SPLITS) * 16;
  tile.first = max(tile.first, start + split * length), tile.end = min(tile.end, start + (split + 1) * length);
  if (tile.first >= tile.end) tile.first = tile.end = 0;
}

// The block writes the tile's queries as `copy_rows` would, while its first keys are on their way.
DEVICE void compute_queries(Element* to, const Inputs& in, const Tile& tile) {
  constexpr int WIDTH = 16 * DEPTH_STEPS;
#pragma unroll 8
  for (int first = 0; first < TILE_ROWS * WIDTH; first += THREADS) {
    const int row = (first + threadIdx.x) / WIDTH, depth = (first + threadIdx.x) % WIDTH;
    const bool is_inside = first / WIDTH < packed_rows() && tile.has_row(row) && depth < DEPTH;
    if (row < TILE_ROWS) to[row * (Q_PITCH / 2) + depth] = is_inside ? query(in, tile.place(row), depth) : Element(0.0f);
  }
}

DEVICE void run(void* shared, const void* q, const void* k, const void* v, void* out, Inputs in) {
  const unsigned memory = __cvta_generic_to_shared(shared);
  const int split = blockIdx.x % SPLITS;
  Warp warp;
  Tile tile;
  tile.locate(blockIdx.x / SPLITS);
  admit_later_kernels();
  in.await_contents();
  if constexpr (!COMPUTES_QUERIES)
    copy_rows<TILE_ROWS, DEPTH, Q_PITCH>(memory, packed_rows() - tile.first_row, [&](int own, int row) {
      return static_cast<const Element*>(q) + q_offset(tile.place(own + row));
    });
  tile.find_keys(in);
  if constexpr (SPLITS > 1) keep_split(tile, split);
  tile.trim_keys(in);

  const Place batch = {tile.batch, 0, 0};
  Ring ring{memory + TILE_ROWS * Q_PITCH, static_cast<const Element*>(k) + k_offset(batch),
            static_cast<const Element*>(v) + v_offset(batch), tile.end, tile.start()};
  ring.fill();
  if constexpr (COMPUTES_QUERIES) compute_queries(static_cast<Element*>(shared), in, tile);
#pragma unroll
  for (int f = 0; f < FRAGMENTS; ++f) warp.softmax[f].start(in, tile, warp.first_row + 16 * f);
  if constexpr (QUERIES_IN_REGISTERS) {
    ring.await_oldest();
#pragma unroll
    for (int step = 0; step < DEPTH_STEPS; ++step) warp.load_queries(memory, step, step);
  }
  for (int key = tile.start(); key < tile.end; key += TILE_KEYS) warp.attend(in, tile, key, memory, ring);
  asm volatile("cp.async.wait_all;" ::: "memory");  // a tile without keys has not waited for its queries

  if constexpr (KEY_WARPS > 1) warp.merge_shares(static_cast<float*>(shared));
  if (warp.share > 0) return;
#pragma unroll
  for (int f = 0; f < FRAGMENTS; ++f) {
    float totals[2];
    warp.softmax[f].totals(totals);
    if constexpr (SPLITS > 1) warp.write_partial(out, tile, split, f, totals);
    else write_rows(in, static_cast<Out*>(out), tile, warp.first_row + 16 * f, warp.sums[f], totals);
  }
}
