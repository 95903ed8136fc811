// What a block of the kernel for few rows keeps in shared memory: its activations, chunk by chunk.
//
// A sum may take its terms in any order, so the activations are laid out to suit the order in which codes decode.
constexpr int CHUNK_CODES = RUN * DEPTH_WARPS * STEP_CODES, CHUNK_VECTORS = CHUNK_CODES / 8;
using Activations = Vector<Element, 8>;

// The totals of each row's sums, such as a norm's. The whole block computes each.
struct RowTotals {
  float* memory;  // for each row its totals, and after all those the warps' parts

  DEVICE const float* of(int row) const { return memory + row * ROW_SUMS; }

  DEVICE void compute(const Tensors& tensors, int first_row, int rows) const {
#pragma unroll
    for (int number = 0; number < ROW_SUMS; ++number) {
      float* parts = memory + TILE_ROWS * (ROW_SUMS + number * 32);
#pragma unroll
      for (int row = 0; row < TILE_ROWS; ++row) {
        float part = 0;
#pragma unroll 2
        for (int vector = threadIdx.x; vector < DEPTH / 8; vector += THREADS)
          part += row_terms(tensors, number, min(first_row + row, rows - 1), 8 * vector, of(row));
#pragma unroll
        for (int apart = 16; apart; apart /= 2) part += __shfl_xor_sync(~0u, part, apart);
        parts[row * 32 + threadIdx.x / 32] = part;
      }
      __syncthreads();
      // Every warp stores the same totals, so none has to wait for another again.
      if (const int row = threadIdx.x % 32; row < TILE_ROWS) {
        float total = 0;
#pragma unroll
        for (int warp = 0; warp < THREADS / 32; ++warp) total += parts[row * 32 + warp];
        memory[row * ROW_SUMS + number] = total;
      }
      __syncwarp();
    }
  }
};

// A thread's share of a chunk's activations, on their way through its registers.
struct Held {
  static constexpr int COUNT = TILE_ROWS * CHUNK_VECTORS, TURNS = (COUNT + THREADS - 1) / THREADS;
  Activations vectors[TURNS];

  DEVICE void load(const Tensors& tensors, const RowTotals& totals, int first_row, int rows, int first_depth) {
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn)
      if (const unsigned index = turn * THREADS + threadIdx.x; COUNT % THREADS == 0 || index < COUNT) {
        const int row = index / CHUNK_VECTORS, vector = min(first_depth / 8 + int(index % CHUNK_VECTORS), DEPTH / 8 - 1);
        vectors[turn] = activations_at(tensors, min(first_row + row, rows - 1), 8 * vector, totals.of(row));
      }
  }

  DEVICE void store(Activations* staged, int first_depth) const {
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn)
      if (const unsigned index = turn * THREADS + threadIdx.x; COUNT % THREADS == 0 || index < COUNT) {
        const unsigned vector = index % CHUNK_VECTORS;
        Activations* row = staged + index / CHUNK_VECTORS * ROW_VECTORS;
        if (IS_DEALT) row[vector] = vectors[turn];
        else row[place_of(vector)] = paired(vectors[turn], DEPTH % STEP_CODES == 0 || first_depth + 8 * vector < DEPTH);
      }
  }

  // The four lanes of a step read the same vector of their pieces from neighbouring addresses.
  static DEVICE unsigned place_of(unsigned vector) {
    return (vector / (4 * PIECE_VECTORS) * PIECE_VECTORS + vector % PIECE_VECTORS) * 4 + vector / PIECE_VECTORS % 4;
  }

  // Shifting a word brings the codes `j` and `j + WORD_CODES / 2` to the bottom of its halves.
  static DEVICE Activations paired(const Activations& given, bool is_inside) {
    Activations result;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int within = i % WORD_CODES;
      result.at[i] = is_inside ? given.at[i - within + within / 2 + within % 2 * (WORD_CODES / 2)] : Element(0.0f);
    }
    return result;
  }
};

// Where a lane starts to read the staged activations of eight rows.
DEVICE unsigned first_vector(int row_tile, int step) {
  const unsigned lane = threadIdx.x % 32, row = min(8 * row_tile + (IS_DEALT ? lane % 8 : lane / 4), TILE_ROWS - 1);
  return row * ROW_VECTORS + step * 4 * PIECE_VECTORS + (IS_DEALT ? lane / 8 : lane % 4);
}

// The four pairs of activations that go with a lane's next four pairs of codes.
DEVICE Vector<Pair, 4> staged_pairs(const Activations* at) {
  if constexpr (IS_DEALT) return dealt_pairs(shared_address(at));
  return *reinterpret_cast<const Vector<Pair, 4>*>(at);
}
