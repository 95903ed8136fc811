// Each thread stores its own results: for an output that TMA cannot address, has its channels first, or is split.
// Where they have 16 bits, neighbouring threads first trade them, so that every four threads fill a 32-byte sector.

struct Output {
  using Pairs = Pair<Out>[CHUNK / 8][2];  // [g][h] is this thread's pair in column group g, in its upper or lower row

  Out* data;
  const int lane = threadIdx.x % 32;

  DEVICE explicit Output(void* destination, unsigned = 0) : data(static_cast<Out*>(destination)) {}

  DEVICE void write(const Pairs& pairs, int batch, int row, int column) {
    if constexpr (sizeof(Out) == 2 && STORE_ACROSS == 4 && CHUNK % 16 == 0)
      write_across(pairs, batch, row, column);
    else if constexpr (sizeof(Out) == 2 && STORE_DOWN == 4)
      write_down(pairs, batch, row, column);
    else
      write_as_held(pairs, batch, row, column);
  }

  static DEVICE bool is_inside(int m, int n) {
    return m >= 0 && (N_FACTOR % (TILE_N * CLUSTER_N) == 0 || n < column_count());
  }

  // Four threads hold 16 neighbours, as a pair each of the first 8 and of the second. Each gets four in a row.
  DEVICE uint2 traded(unsigned first, unsigned second) const {
    const unsigned received = __shfl_xor_sync(0xffffffff, lane % 2 ? first : second, 1);
    return lane % 2 ? make_uint2(received, second) : make_uint2(first, received);
  }
  DEVICE int traded_place() const { return lane % 2 * 8 + lane / 2 % 2 * 4; }

  // A template, so that it is compiled only for 16 bits.
  template <class Held> DEVICE void write_across(const Held& pairs, int batch, int row, int column) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int m = output_row(batch, row + lane / 4 + 8 * h);
#pragma unroll
      for (int g = 0; g + 1 < CHUNK / 8; g += 2) {
        const uint2 four = traded(same_bits<unsigned>(pairs[g][h]), same_bits<unsigned>(pairs[g + 1][h]));
        const int n = column + 8 * g + traded_place();
        if (is_inside(m, n)) *reinterpret_cast<uint2*>(data + output_offset(batch, m, n)) = four;
      }
    }
  }

  static DEVICE unsigned transposed(unsigned pair) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    return pair;
  }

  template <class Held> DEVICE void write_down(const Held& pairs, int batch, int row, int column) {
    const int m = output_row(batch, row + traded_place());
#pragma unroll
    for (int g = 0; g < CHUNK / 8; ++g) {
      const uint2 four = traded(transposed(same_bits<unsigned>(pairs[g][0])), transposed(same_bits<unsigned>(pairs[g][1])));
      const int n = column + 8 * g + lane / 4;
      if (is_inside(m, n)) *reinterpret_cast<uint2*>(data + output_offset(batch, m, n)) = four;
    }
  }

  DEVICE void write_as_held(const Pairs& pairs, int batch, int row, int column) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int m = output_row(batch, row + lane / 4 + 8 * h);
#pragma unroll
      for (int g = 0; g < CHUNK / 8; ++g) {
        const int n = column + 8 * g + lane % 4 * 2;
        if (!is_inside(m, n)) continue;
        if constexpr (STORE_ACROSS > 1) {
          using Word = Bits<sizeof(Pair<Out>)>::type;
          *reinterpret_cast<Word*>(data + output_offset(batch, m, n)) = same_bits<Word>(pairs[g][h]);
        } else {
          data[output_offset(batch, m, n)] = pairs[g][h].at[0];
          if (is_inside(m, n + 1)) data[output_offset(batch, m, n + 1)] = pairs[g][h].at[1];
        }
      }
    }
  }

  DEVICE void close() {}
};
