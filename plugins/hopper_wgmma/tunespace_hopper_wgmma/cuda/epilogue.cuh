// Takes one warp's sums through the epilogue function to the output, a chunk of columns at a time.
// Its inputs are fetched CHUNKS_AHEAD chunks early: the first ones before the tile is even summed.

struct Epilogue {
  static constexpr int ACROSS = COLUMNS / CHUNK, CHUNKS = SLABS * ACROSS, GROUPS = CHUNK / 8, SUMS = 4 * GROUPS;

  const Inputs& inputs;
  const Tile origin;  // of this warp's rows in its first slab
  Fetched fetched[CHUNKS][GROUPS][2];  // only the chunks in flight take registers

  DEVICE Epilogue(const Inputs& inputs, Tile origin) : inputs(inputs), origin(origin) {
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS_AHEAD; ++chunk) fetch_chunk(chunk, fetched[chunk]);
  }

  DEVICE int row(int chunk) const { return origin.row + chunk / ACROSS * 64; }
  DEVICE int column(int chunk) const { return origin.column + chunk % ACROSS * CHUNK; }

  // Beyond an edge, a thread computes some element inside instead, and the output drops it.
  DEVICE int m(int chunk, int h) const {
    return max(output_row(origin.batch, row(chunk) + threadIdx.x % 32 / 4 + 8 * h), 0);
  }
  DEVICE int n(int chunk, int g, int side) const {
    const int exact = column(chunk) + 8 * g + threadIdx.x % 4 * 2 + side;
    if constexpr (N_FACTOR % (TILE_N * CLUSTER_N) == 0) return exact;
    return min(exact, N_FACTOR % 2 ? column_count() - 1 : column_count() - 2 + side);
  }

  DEVICE void fetch_chunk(int chunk, Fetched (&loaded)[GROUPS][2]) const {
#pragma unroll
    for (int g = 0; g < GROUPS; ++g)
#pragma unroll
      for (int h = 0; h < 2; ++h)
        loaded[g][h] = fetch_pair(inputs, origin.batch, m(chunk, h), {n(chunk, g, 0), n(chunk, g, 1)});
  }

  DEVICE void write(const Sum (&sums)[SLABS][COLUMNS / 2], Output& output) {
    if constexpr (LOOPS_OVER_CHUNKS) {
      write_in_a_loop(sums, output);
    } else {
#pragma unroll
      for (int chunk = 0; chunk < CHUNKS; ++chunk) {
        Pair<Out> pairs[GROUPS][2];
        finish_chunk(chunk, sums[chunk / ACROSS] + chunk % ACROSS * SUMS, fetched[chunk], pairs);
        if (chunk + CHUNKS_AHEAD < CHUNKS) fetch_chunk(chunk + CHUNKS_AHEAD, fetched[chunk + CHUNKS_AHEAD]);
        output.write(pairs, origin.batch, row(chunk), column(chunk));
      }
    }
  }

  // Registers have no run-time index, so each turn first branches to the moves that bring its own sums.
  DEVICE void write_in_a_loop(const Sum (&sums)[SLABS][COLUMNS / 2], Output& output) {
#pragma unroll 1
    for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      Sum totals[SUMS];
      bring<0, CHUNKS>(chunk, sums, totals);
      Fetched next[GROUPS][2];
      fetch_chunk(min(chunk + 1, CHUNKS - 1), next);
      Pair<Out> pairs[GROUPS][2];
      finish_chunk(chunk, totals, fetched[0], pairs);
      output.write(pairs, origin.batch, row(chunk), column(chunk));
#pragma unroll
      for (int g = 0; g < GROUPS; ++g) fetched[0][g][0] = next[g][0], fetched[0][g][1] = next[g][1];
    }
  }

  template <int FIRST, int END>
  static DEVICE void bring(int chunk, const Sum (&sums)[SLABS][COLUMNS / 2], Sum (&totals)[SUMS]) {
    if constexpr (END - FIRST == 1) {
#pragma unroll
      for (int i = 0; i < SUMS; ++i) totals[i] = moved(sums[FIRST / ACROSS][FIRST % ACROSS * SUMS + i]);
    } else if (chunk < (FIRST + END) / 2) {
      bring<FIRST, (FIRST + END) / 2>(chunk, sums, totals);
    } else {
      bring<(FIRST + END) / 2, END>(chunk, sums, totals);
    }
  }

  DEVICE void finish_chunk(int chunk, const Sum* totals, const Fetched (&loaded)[GROUPS][2],
                           Pair<Out> (&pairs)[GROUPS][2]) const {
#pragma unroll
    for (int g = 0; g < GROUPS; ++g)
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const Sum* pair = totals + 4 * g + 2 * h;
        pairs[g][h] = narrow(finish(pair[0], inputs, loaded[g][h], 0, origin.batch, m(chunk, h), n(chunk, g, 0)),
                             finish(pair[1], inputs, loaded[g][h], 1, origin.batch, m(chunk, h), n(chunk, g, 1)));
      }
  }
};
