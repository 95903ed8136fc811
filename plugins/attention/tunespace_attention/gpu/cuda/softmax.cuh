// The online softmax of 16 rows, on the registers in which both mma.sync and wgmma leave their sums.
//
// Of each group of 8 columns, a thread holds four elements: columns 2 * (lane % 4) and the next, in row lane / 4 and
// in the row 8 below. Element i is therefore in column `column_of(i)`, and in the thread's row `half_of(i)`.

DEVICE constexpr int half_of(int i) { return i / 2 % 2; }
DEVICE constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }  // counted from the thread's own first column
DEVICE int own_column() { return threadIdx.x % 4 * 2; }
DEVICE int own_row(int half) { return threadIdx.x % 32 / 4 + 8 * half; }

// Weights are taken relative to a row's peak, which moves only once a weight would pass 2^SLACK_BITS. So most blocks
// need neither a shuffle nor a rescaling of the sums. Where scores climb along a row, as ALiBi's do, the peak moves
// LEAD_BITS past the maximum. Only bfloat16 has the range for that.
constexpr int SLACK_BITS = IS_BFLOAT16 ? 40 : 8, LEAD_BITS = IS_BFLOAT16 ? 40 : 0;

// Up to here, `peak * SCALE` rounds by too little to matter, and one multiply-add gives the exponent of a weight.
constexpr float MODEST_PEAK = 1024.0f / SCALE;

// What sums that are relative to one peak are multiplied by, to make them relative to a higher one.
DEVICE float rescaling(float peak, float higher) { return power_of_two((peak - higher) * SCALE); }

// Rounds the weights for the second product. Four registers in a row are its left operand for 16 keys.
template <int COUNT> DEVICE void round_weights(const float (&weights)[COUNT], unsigned (&rounded)[COUNT / 2]) {
#pragma unroll
  for (int i = 0; i < COUNT / 2; ++i) rounded[i] = element_pair(weights[2 * i], weights[2 * i + 1]);
}

template <int COUNT> DEVICE void rescale(float (&sums)[COUNT], const float (&factors)[2]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) sums[i] *= factors[half_of(i)];
}

// Whether a block can pass the last key.
constexpr bool CAN_OVERHANG = KEYS_FACTOR % TILE_KEYS != 0 || HAS_FIRST || SPLITS > 1;

// A warp's branches here are all uniform. Each costs as much as ten scores, so the usual block meets as few as it can.
struct Softmax {
  ScoreChange change[2];
  int first[2], end[2];
  int common_first, common_end;  // of the keys that all 16 rows see
  float peak[2];
  float slack;     // how far a score may pass the peak; NaN, which nothing stays below, unless both peaks are modest
  float total[2];  // of this thread's own columns
  float shift[2];  // what the exponents of the current block still lack

  // `row` is the first of the 16 within the tile.
  DEVICE void start(const Inputs& in, const Tile& tile, int row) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Place at = tile.place(row + own_row(half));
      change[half].start(in, at);
      first[half] = max(first_key(in, at), tile.first), end[half] = min(end_key(in, at), tile.end);
      peak[half] = LOWEST, total[half] = 0;
    }
    slack = NAN;
    if (HAS_FIRST) common_first = __reduce_max_sync(ALL_LANES, max(first[0], first[1]));
    if (HAS_END || CAN_OVERHANG) common_end = __reduce_min_sync(ALL_LANES, min(end[0], end[1]));
  }

  // Turns the products with the keys from `key` on into scores. If it returns true, the sums so far have to be
  // rescaled by `factors`.
  template <int COUNT>
  DEVICE bool score(const Inputs& in, const Tile& tile, int key, float (&scores)[COUNT], float (&factors)[2]) {
    change_and_mask(in, tile, key, scores);
    float offset[2];
    bool is_usual = true;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      offset[half] = change[half].offset(key + own_column());
      const float distance = offset[half] - peak[half];
      is_usual &= own_ceiling(scores, half) + distance <= slack;
      shift[half] = distance * SCALE;
    }
    if (__builtin_expect(__all_sync(ALL_LANES, is_usual), true)) return false;

#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float highest = own_maximum(scores, half) + offset[half];
      highest = fmaxf(highest, __shfl_xor_sync(ALL_LANES, highest, 1));
      highest = fmaxf(highest, __shfl_xor_sync(ALL_LANES, highest, 2));
      if (HAS_OFFSET && fabsf(highest) <= MODEST_PEAK) highest += LEAD_BITS / SCALE;
      highest = fmaxf(highest, peak[half]);
      factors[half] = rescaling(peak[half], highest);
      total[half] *= factors[half], peak[half] = highest;
      shift[half] = (offset[half] - highest) * SCALE;
    }
    slack = SLACK_BITS / SCALE;
    if (__builtin_expect(__any_sync(ALL_LANES, fmaxf(fabsf(peak[0]), fabsf(peak[1])) > MODEST_PEAK), false)) {
#pragma unroll
      for (int i = 0; i < COUNT; ++i) scores[i] = scores[i] + offset[half_of(i)] - peak[half_of(i)];
      shift[0] = shift[1] = 0, slack = NAN;
    }
    return true;
  }

  // Turns those scores into weights. Without ADDS_UP, the caller has another way to their total.
  template <bool ADDS_UP = true, int COUNT> DEVICE void weigh(float (&scores)[COUNT]) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      scores[i] = power_of_two(fmaf(scores[i], SCALE, shift[half_of(i)]));
      if (ADDS_UP) total[half_of(i)] += scores[i];
    }
  }

  // Each row's sum of weights, over the four threads that hold the row.
  DEVICE void totals(float (&sums)[2]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      sums[half] = total[half] + __shfl_xor_sync(ALL_LANES, total[half], 1);
      sums[half] += __shfl_xor_sync(ALL_LANES, sums[half], 2);
    }
  }

 private:
  template <int COUNT>
  DEVICE void change_and_mask(const Inputs& in, const Tile& tile, int key, float (&scores)[COUNT]) const {
    const int own = key + own_column();
    if (SCORE_LOADS && CAN_OVERHANG && key + 2 * COUNT > key_count()) {  // keys past the end load what the last ones do
#pragma unroll
      for (int i = 0; i < COUNT; ++i) {
        const int step = KEYS_FACTOR % 2 ? 0 : i % 2, last = KEYS_FACTOR % 2 ? key_count() - 1 : key_count() - 2;
        scores[i] = change[half_of(i)](in, scores[i], min(own + column_of(i) - step, last), step);
      }
    } else {
#pragma unroll
      for (int i = 0; i < COUNT; ++i) scores[i] = change[half_of(i)](in, scores[i], own, column_of(i));
    }

    const bool is_cut_above = (HAS_END || CAN_OVERHANG) && key + 2 * COUNT > common_end;
    const bool is_cut_below = HAS_FIRST && key < common_first, has_holes = HAS_KEY_MASK && tile.has_holes;
    if (__builtin_expect(!(is_cut_above | is_cut_below | has_holes), true)) return;
    if (is_cut_above) {
#pragma unroll
      for (int i = 0; i < COUNT; ++i)
        if (column_of(i) >= end[half_of(i)] - own) scores[i] = -INFINITY;
    }
    if (is_cut_below) {
#pragma unroll
      for (int i = 0; i < COUNT; ++i)
        if (column_of(i) < first[half_of(i)] - own) scores[i] = -INFINITY;
    }
    if (has_holes) {
#pragma unroll
      for (int i = 0; i < COUNT; ++i)
        if (!is_seen(in, tile.place(0), min(own + column_of(i), key_count() - 1))) scores[i] = -INFINITY;
    }
  }

  // At least the maximum. Hopper compares three integers at once, and positive floats are ordered as their bits are.
  // That says nothing about scores below 0, so it serves only where the slack is wide.
  template <int COUNT> static DEVICE float own_ceiling(const float (&scores)[COUNT], int half) {
#if __CUDA_ARCH__ >= 900
    if constexpr (IS_BFLOAT16) {
      int chains[2] = {0, 0};
#pragma unroll
      for (int i = 2 * half; i < COUNT; i += 4)
        chains[i / 4 % 2] = __vimax3_s32(chains[i / 4 % 2], __float_as_int(scores[i]), __float_as_int(scores[i + 1]));
      return __int_as_float(max(chains[0], chains[1]));
    }
#endif
    return own_maximum(scores, half);
  }

  template <int COUNT> static DEVICE float own_maximum(const float (&scores)[COUNT], int half) {
    float chains[4];  // they hide each other's latency
#pragma unroll
    for (int i = 0; i < COUNT / 2; ++i) {
      const float score = scores[i / 2 * 4 + 2 * half + i % 2];
      chains[i % 4] = i < 4 ? score : fmaxf(chains[i % 4], score);
    }
    return fmaxf(fmaxf(chains[0], chains[1]), fmaxf(chains[2], chains[3]));
  }
};
