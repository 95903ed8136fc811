// What the kernels on `mma.sync` share: how they multiply pieces of codes, and the terms that a block keeps for them.
//
// A *piece* is 16 bytes of one column's codes, and a *step* is four pieces, one for each of four neighbouring lanes.
// A *vector* is eight activations of one row, or a lane's eight codes that go with them.
constexpr int WORD_CODES = 32 / BITS, PIECE_CODES = 4 * WORD_CODES, STEP_CODES = 4 * PIECE_CODES;
constexpr int PIECE_VECTORS = PIECE_CODES / 8, ROW_TILES = (TILE_ROWS + 7) / 8;
constexpr int STEP_TERMS = IS_DEALT && GROUP % STEP_CODES ? PIECE_VECTORS : 1;  // sets that a thread needs in a step

// Adds one vector's products for 16 columns. A lane has the pieces and terms of the column `lane / 4` and 8 further on.
template <bool TAKES_SHORTCUT>
DEVICE void add_vector(
    float (&sums)[ROW_TILES][4], const Decoder& decoder, int vector, const uint4* pieces, const Terms* terms,
    const Vector<Pair, 4> (&activations)[ROW_TILES], bool is_inside) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    Pair weights[2][2];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int side = i / 2, pair = 4 * vector + 2 * half + i % 2, place = pair % (WORD_CODES / 2);
      const unsigned word = reinterpret_cast<const unsigned*>(&pieces[side])[pair / (WORD_CODES / 2)];
      const Pair decoded =
          TAKES_SHORTCUT ? shrunk_weights(word, place, terms[side]) : decoder.weights(word >> place * BITS, terms[side]);
      weights[side][i % 2] = is_inside ? decoded : pair_of(0, 0);
    }
#pragma unroll
    for (int tile = 0; tile < ROW_TILES; ++tile) mma(sums[tile], weights[0], weights[1], activations[tile].at + 2 * half);
  }
}

// The terms of a block's columns, from a depth on, on their way to shared memory. Their loads can start long before.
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

  // The whole block stores them, with any that it could not hold. Returns whether all of them allow the shortcut.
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
    return HAS_TERMS && __syncthreads_and(all_allow) && HAS_SHORTCUT;
  }
};
