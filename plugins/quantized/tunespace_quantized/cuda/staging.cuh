// What a block of the kernel for few rows keeps in shared memory for one chunk of the depth: activations and terms.
//
// A *piece* is 16 bytes of one column's codes, and a *step* is four pieces, one for each of four neighbouring lanes.
// A sum may take its terms in any order, so the activations are laid out to suit the order in which codes decode.
constexpr int THREADS = 32 * COLUMN_WARPS * DEPTH_WARPS, TILE_COLUMNS = 16 * FRAGMENTS * COLUMN_WARPS;
constexpr int WORD_CODES = 32 / BITS, PIECE_CODES = 4 * WORD_CODES, STEP_CODES = 4 * PIECE_CODES;
constexpr int CHUNK_CODES = RUN * DEPTH_WARPS * STEP_CODES;
constexpr int PIECE_VECTORS = PIECE_CODES / 8;  // of eight activations
constexpr int ROW_VECTORS = CHUNK_CODES / 8 | 4;  // an odd multiple of four, so that two rows fill all the banks
using Activations = Vector<Element, 8>;

// The totals of each row's sums, such as a norm's. The whole block computes each, and every thread gets it.
struct RowTotals {
  float of[ROW_SUMS ? TILE_ROWS : 1][ROW_SUMS + 1];

  DEVICE void compute(const Tensors& tensors, int first_row, int rows, float* scratch) {
#pragma unroll
    for (int number = 0; number < ROW_SUMS; ++number) {
      float* parts = scratch + number * TILE_ROWS * 32;
#pragma unroll
      for (int row = 0; row < TILE_ROWS; ++row) {
        float part = 0;
#pragma unroll 2
        for (int vector = threadIdx.x; vector < DEPTH / 8; vector += THREADS)
          part += row_terms(tensors, number, min(first_row + row, rows - 1), 8 * vector, of[row]);
#pragma unroll
        for (int apart = 16; apart; apart /= 2) part += __shfl_xor_sync(~0u, part, apart);
        parts[row * 32 + threadIdx.x / 32] = part;
      }
      __syncthreads();
#pragma unroll
      for (int row = 0; row < TILE_ROWS; ++row) {
        of[row][number] = 0;
#pragma unroll
        for (int warp = 0; warp < THREADS / 32; ++warp) of[row][number] += parts[row * 32 + warp];
      }
    }
  }
};

// The four lanes of a step read the same vector of their pieces from neighbouring addresses.
DEVICE void stage_vector(Activations* staged, const Activations& given, int vector, bool is_inside) {
  if (IS_DEALT) {  // each lane has one of these four pairs
#pragma unroll
    for (int lane = 0; lane < 4; ++lane)
      reinterpret_cast<Pair*>(staged + vector / 4 * 4 + lane)[vector % 4] = reinterpret_cast<const Pair*>(&given)[lane];
    return;
  }
  // Shifting a word brings the codes `j` and `j + WORD_CODES / 2` to the bottom of its halves.
  Activations paired;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int within = i % WORD_CODES;
    paired.at[i] = is_inside ? given.at[i - within + within / 2 + within % 2 * (WORD_CODES / 2)] : Element(0.0f);
  }
  const int step = vector / (4 * PIECE_VECTORS), piece = vector / PIECE_VECTORS % 4;
  staged[(step * PIECE_VECTORS + vector % PIECE_VECTORS) * 4 + piece] = paired;
}

// Calls `store(index, load(index))` for each index below COUNT, with several of a thread's loads in flight.
template <int COUNT, int AT_ONCE, class Load, class Store> DEVICE void spread(Load load, Store store) {
  constexpr int turns = (COUNT + THREADS - 1) / THREADS, batch = turns < AT_ONCE ? turns : AT_ONCE;
#pragma unroll 1
  for (int first = threadIdx.x; first < COUNT; first += batch * THREADS) {
    decltype(load(0)) loaded[batch];
#pragma unroll
    for (int i = 0; i < batch; ++i) loaded[i] = load(min(first + i * THREADS, COUNT - 1));
#pragma unroll
    for (int i = 0; i < batch; ++i)
      if (first + i * THREADS < COUNT) store(first + i * THREADS, loaded[i]);
  }
}

DEVICE void stage_activations(
    Activations* staged, const Tensors& tensors, const RowTotals& totals, int first_row, int rows, int first_depth) {
  constexpr int vectors = CHUNK_CODES / 8;
  constexpr int together = ROW_SUMS ? 1 : TILE_ROWS;  // the totals are registers, so their rows have to be constants
#pragma unroll
  for (int start = 0; start < TILE_ROWS; start += together) {
    const auto load = [&](int index) {
      const int row = min(first_row + start + index / vectors, rows - 1);
      return activations_at(tensors, row, 8 * min(first_depth / 8 + index % vectors, DEPTH / 8 - 1), totals.of[start]);
    };
    const auto store = [&](int index, const Activations& given) {
      const bool is_inside = DEPTH % STEP_CODES == 0 || first_depth + 8 * (index % vectors) < DEPTH;
      stage_vector(staged + (start + index / vectors) * ROW_VECTORS, given, index % vectors, is_inside);
    };
    spread<together * vectors, 8>(load, store);
  }
}

DEVICE void stage_terms(Terms* staged, const Tensors& tensors, int first_column, int first_depth) {
  const auto load = [&](int index) {
    const int column = min(first_column + index / CHUNK_GROUPS, COLUMNS - 1);
    return terms_of(tensors, column, min(first_depth / GROUP + index % CHUNK_GROUPS, GROUPS - 1));
  };
  const auto store = [&](int index, const Terms& terms) {
    staged[index / CHUNK_GROUPS * TERM_PITCH + index % CHUNK_GROUPS] = terms;
  };
  if (HAS_TERMS) spread<TILE_COLUMNS * CHUNK_GROUPS, 16>(load, store);
}
