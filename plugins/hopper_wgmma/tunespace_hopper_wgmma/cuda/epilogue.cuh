// Takes one warp's sums through the epilogue function to the output, a chunk of columns at a time.
// Its inputs are fetched CHUNKS_AHEAD chunks early: the first ones before the tile is even summed.

struct Epilogue {
  static constexpr int ACROSS = COLUMNS / CHUNK, CHUNKS = SLABS * ACROSS, GROUPS = CHUNK / 8;

  const Inputs& inputs;
  const Tile origin;  // of this warp's rows in its first slab
  Fetched fetched[CHUNKS][GROUPS][2];  // only the chunks in flight take registers

  DEVICE Epilogue(const Inputs& inputs, Tile origin) : inputs(inputs), origin(origin) {
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS_AHEAD; ++chunk) fetch_chunk(chunk);
  }

  DEVICE int row(int chunk) const { return origin.row + chunk / ACROSS * 64; }
  DEVICE int column(int chunk) const { return origin.column + chunk % ACROSS * CHUNK; }

  // Beyond an edge, a thread computes some element inside instead, and the output drops it.
  DEVICE int m(int chunk, int h) const { return max(output_row(row(chunk) + threadIdx.x % 32 / 4 + 8 * h), 0); }
  DEVICE int n(int chunk, int g, int side) const {
    const int exact = column(chunk) + 8 * g + threadIdx.x % 4 * 2 + side;
    if constexpr (N % (TILE_N * CLUSTER_N) == 0) return exact;
    return min(exact, N % 2 ? N - 1 : N - 2 + side);
  }

  DEVICE void fetch_chunk(int chunk) {
#pragma unroll
    for (int g = 0; g < GROUPS; ++g)
#pragma unroll
      for (int h = 0; h < 2; ++h)
        fetched[chunk][g][h] = fetch_pair(inputs, origin.batch, m(chunk, h), {n(chunk, g, 0), n(chunk, g, 1)});
  }

  DEVICE void write(const Sum (&sums)[SLABS][COLUMNS / 2], Output& output) {
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      Pair<Out> pairs[GROUPS][2];
#pragma unroll
      for (int g = 0; g < GROUPS; ++g)
#pragma unroll
        for (int h = 0; h < 2; ++h) {
          const Sum* pair = &sums[chunk / ACROSS][(chunk % ACROSS * GROUPS + g) * 4 + 2 * h];
          const Fetched& x = fetched[chunk][g][h];
          pairs[g][h] = narrow(finish(pair[0], inputs, x, 0, origin.batch, m(chunk, h), n(chunk, g, 0)),
                               finish(pair[1], inputs, x, 1, origin.batch, m(chunk, h), n(chunk, g, 1)));
        }
      if (chunk + CHUNKS_AHEAD < CHUNKS) fetch_chunk(chunk + CHUNKS_AHEAD);
      output.write(pairs, origin.batch, row(chunk), column(chunk));
    }
  }
};
