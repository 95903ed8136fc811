// A block keeps the terms of its columns in shared memory. THREADS counts those of its threads that multiply.

// Those threads wait for each other, as in `__syncthreads_and`.
DEVICE bool holds_for_all(bool own) {
  int all;
  asm volatile("{ .reg .pred vote; setp.ne.s32 vote, %1, 0; bar.red.and.pred vote, 1, %2, vote; selp.s32 %0, 1, 0, vote; }"
               : "=r"(all) : "r"(int(own)), "n"(THREADS) : "memory");
  return all;
}

// The terms from a depth on, on their way to shared memory. Their loads can start long before.
struct HeldTerms {
  static constexpr int COUNT = HAS_TERMS * TILE_COLUMNS * BLOCK_GROUPS, TURNS = (COUNT + THREADS - 1) / THREADS;
  static constexpr int HELD = TURNS < 1 ? 1 : TURNS < 16 ? TURNS : 16;
  int first_column, first_depth;
  Terms held[HELD];

  DEVICE void load(const Tensors& tensors, int first_index = 0) {
#pragma unroll
    for (int i = 0; i < HELD * HAS_TERMS; ++i) {
      const unsigned index = min(first_index + i * THREADS + int(threadIdx.x), COUNT - 1);
      const int column = first_column + index / BLOCK_GROUPS, group = first_depth / GROUP + index % BLOCK_GROUPS;
      held[i] = terms_of(tensors, min(column, COLUMNS - 1), min(group, GROUPS - 1));
    }
  }

  // The threads store them, with any that they could not hold. Returns whether all of them allow the shortcut.
  DEVICE bool store(Terms* staged, const Tensors& tensors) {
    bool all_allow = true;
#pragma unroll 1
    for (int first_index = 0; first_index < COUNT; first_index += HELD * THREADS) {
      if (first_index) load(tensors, first_index);
#pragma unroll
      for (int i = 0; i < HELD; ++i) {
        all_allow &= allows_shortcut(held[i]);
        if (const unsigned index = first_index + i * THREADS + threadIdx.x; index < COUNT)
          staged[index / BLOCK_GROUPS * TERM_PITCH + index % BLOCK_GROUPS] = held[i];
      }
    }
    return HAS_TERMS && holds_for_all(all_allow) && HAS_SHORTCUT;
  }
};
