// Finishing 16 rows, and storing them straight from the registers.

// Transposes 4 x 4 words among the four lanes that hold a row. Lane t then has the whole of the t-th 8 columns.
DEVICE uint4 gathered(const unsigned (&words)[4]) {
  const bool is_odd = threadIdx.x & 1, is_high = threadIdx.x & 2;
  const unsigned low = __shfl_xor_sync(ALL_LANES, is_odd ? words[0] : words[1], 1);
  const unsigned high = __shfl_xor_sync(ALL_LANES, is_odd ? words[2] : words[3], 1);
  const uint2 first = is_odd ? make_uint2(low, words[1]) : make_uint2(words[0], low);
  const uint2 second = is_odd ? make_uint2(high, words[3]) : make_uint2(words[2], high);
  const unsigned x = __shfl_xor_sync(ALL_LANES, is_high ? first.x : second.x, 2);
  const unsigned y = __shfl_xor_sync(ALL_LANES, is_high ? first.y : second.y, 2);
  return is_high ? make_uint4(x, y, second.x, second.y) : make_uint4(first.x, first.y, x, y);
}

// A branch around the store would make ptxas take the warp to be divided, and give up its uniform registers.
DEVICE void store_if(bool is_due, Out* to, uint4 piece) {
  asm volatile("{ .reg .pred due; setp.ne.b32 due, %5, 0; @due st.global.v4.b32 [%0], {%1, %2, %3, %4}; }"
               ::"l"(__cvta_generic_to_global(to)), "r"(piece.x), "r"(piece.y), "r"(piece.z), "r"(piece.w),
               "r"(int(is_due)) : "memory");
}

// `row` is the first of the 16 within the tile. `sums` may have more columns than the result.
template <int COUNT>
DEVICE void write_rows(
    const Inputs& in, Out* out, const Tile& tile, int row, const float (&sums)[COUNT], const float (&totals)[2]) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Place at = tile.place(row + own_row(half));
    const bool exists = tile.has_row(row + own_row(half));
    const float share = share_of(totals[half]);
    Out* const start = out + out_offset(at);
    const auto element = [&](int group, int side) {
      return result(in, at, 8 * group + own_column() + side, sums[4 * group + 2 * half + side] * share, totals[half]);
    };
    if constexpr (OUT_IS_HALF && OUT_STRIDE == 1) {
#pragma unroll
      for (int group = 0; group < COLUMNS / 8; group += 4) {
        unsigned words[4] = {};
#pragma unroll
        for (int i = 0; i < 4; ++i)
          if (group + i < COLUMNS / 8) words[i] = out_pair(element(group + i, 0), element(group + i, 1));
        const uint4 piece = gathered(words);
        const int column = 8 * (group + threadIdx.x % 4);
        store_if(exists && column < COLUMNS, start + column, piece);
      }
    } else if (exists) {
#pragma unroll
      for (int i = 0; i < COLUMNS / 4; ++i)
        start[(i / 2 * 8 + own_column() + i % 2) * OUT_STRIDE] = Out(element(i / 2, i % 2));
    }
  }
}
