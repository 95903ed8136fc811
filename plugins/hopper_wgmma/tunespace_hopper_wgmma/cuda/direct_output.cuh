// Each thread stores its own results: for an output that TMA cannot address, is transposed, or is split.

struct Output {
  Out* data;

  DEVICE Output(void* destination, const Shared&, int) : data(static_cast<Out*>(destination)) {}

  // `pairs[g][h]` is this thread's pair in column group g, in its upper (h = 0) or lower row.
  DEVICE void write(const Pair<Out> (&pairs)[CHUNK / 8][2], int batch, int row, int column) {
    constexpr bool WHOLE = N % (TILE_N * CLUSTER_N) == 0;
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int m = output_row(row + lane / 4 + 8 * h);
#pragma unroll
      for (int g = 0; g < CHUNK / 8; ++g) {
        const int n = column + 8 * g + lane % 4 * 2;
        if (m < 0 || !(WHOLE || n < N)) continue;
        if constexpr (STORES_PAIRS) {
          using Word = Bits<sizeof(Pair<Out>)>::type;
          *reinterpret_cast<Word*>(data + output_offset(batch, m, n)) = same_bits<Word>(pairs[g][h]);
        } else {
          data[output_offset(batch, m, n)] = pairs[g][h].at[0];
          if (WHOLE || n + 1 < N) data[output_offset(batch, m, n + 1)] = pairs[g][h].at[1];
        }
      }
    }
  }

  DEVICE void close() {}
};
