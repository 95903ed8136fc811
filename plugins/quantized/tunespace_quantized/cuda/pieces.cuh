// What the kernels on `mma.sync` share: how they multiply pieces of codes.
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
      const Pair decoded = decoded_pair<TAKES_SHORTCUT>(decoder, word, place, terms[side]);
      weights[side][i % 2] = is_inside ? decoded : pair_of(0, 0);
    }
#pragma unroll
    for (int tile = 0; tile < ROW_TILES; ++tile) mma(sums[tile], weights[0], weights[1], activations[tile].at + 2 * half);
  }
}
