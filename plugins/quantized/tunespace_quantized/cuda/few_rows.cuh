// The kernel for few rows. Each thread streams its own pieces of the codes through a ring in shared memory.
//
// The weights are the matrix instruction's large operand, so one row wastes no more than its 8 narrow columns. The ring
// fills before the kernel waits for the one before it, so memory stays busy between the layers of a model.
constexpr int ROW_TILES = (TILE_ROWS + 7) / 8, WARP_STEPS = CHUNKS * RUN, PIECES = DEPTH / PIECE_CODES;
constexpr int COLUMN_BYTES = PIECES * 16, STEPS = (PIECES + 3) / 4;

DEVICE void copy_piece(uint4* to, const char* from) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from) : "memory");
#else
  *to = *reinterpret_cast<const uint4*>(from);
#endif
}

DEVICE void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

template <int PENDING> DEVICE void await_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
}

// Where a thread is. Of each fragment of 16 columns it has the columns `lane / 4` and 8 further on.
struct Place {
  int rank, first_row, first_column, depth_warp, column, piece;

  DEVICE Place(int rows) {
    const int tile = blockIdx.x / SPLITS, row_tiles = (rows + TILE_ROWS - 1) / TILE_ROWS, warp = threadIdx.x / 32;
    rank = blockIdx.x % SPLITS, first_row = tile % row_tiles * TILE_ROWS, first_column = tile / row_tiles * TILE_COLUMNS;
    depth_warp = warp % DEPTH_WARPS, column = warp / DEPTH_WARPS * 16 * FRAGMENTS + threadIdx.x % 32 / 4;
    piece = threadIdx.x % 4;
  }

  DEVICE int chunk_start(int chunk) const { return (rank * CHUNKS + chunk) * CHUNK_CODES; }

  // The step of the whole depth that is this warp's `turn`-th.
  DEVICE int step(int turn) const { return chunk_start(turn / RUN) / STEP_CODES + depth_warp * RUN + turn % RUN; }
};

struct Ring {
  uint4* own;
  const char* columns[2 * FRAGMENTS];

  DEVICE Ring(char* shared, const Tensors& tensors, const Place& place) {
    own = reinterpret_cast<uint4*>(shared) + threadIdx.x;
#pragma unroll
    for (int i = 0; i < 2 * FRAGMENTS; ++i)
      columns[i] = codes_in(tensors) + min(place.first_column + place.column + 8 * i, COLUMNS - 1) * size_t(COLUMN_BYTES);
  }

  DEVICE uint4& at(int turn, int column) const { return own[(turn % SLOTS * 2 * FRAGMENTS + column) * THREADS]; }

  DEVICE void fetch(const Place& place, int turn) const {
    const int piece = 4 * place.step(turn) + place.piece;
    if (turn < WARP_STEPS && piece < PIECES)
#pragma unroll
      for (int i = 0; i < 2 * FRAGMENTS; ++i) copy_piece(&at(turn, i), columns[i] + 16 * piece);
    commit_copies();
  }

  DEVICE void fill(const Place& place) const {
#pragma unroll
    for (int turn = 0; turn < SLOTS; ++turn) fetch(place, turn);
  }

  // Ask the L2 cache for what the ring has no room for. That is right even for codes that are still being written.
  DEVICE void prefetch(const Place& place, int first_turn) const {
    for (int turn = first_turn + 2 * place.piece; turn < min(first_turn + AHEAD, WARP_STEPS); turn += 8)
#pragma unroll
      for (int i = 0; i < 2 * FRAGMENTS; ++i)
        if (place.step(turn) < STEPS) asm volatile("prefetch.global.L2 [%0];" ::"l"(columns[i] + 64 * place.step(turn)));
  }
};

using Sums = float[FRAGMENTS][ROW_TILES][4];

DEVICE void add_step(
    Sums& sums, const Decoder& decoder, const uint4 (&pieces)[2 * FRAGMENTS], const Terms (&terms)[2 * FRAGMENTS],
    const Activations* staged, bool is_inside) {
#pragma unroll
  for (int vector = 0; vector < PIECE_VECTORS; ++vector) {
    Vector<Pair, 4> activations[ROW_TILES];
#pragma unroll
    for (int tile = 0; tile < ROW_TILES; ++tile) {
      const int row = min(8 * tile + int(threadIdx.x % 32 / 4), TILE_ROWS - 1);
      activations[tile] = reinterpret_cast<const Vector<Pair, 4>&>(staged[row * ROW_VECTORS + 4 * vector]);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half)
#pragma unroll
      for (int fragment = 0; fragment < FRAGMENTS; ++fragment) {
        Pair weights[2][2];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int column = 2 * fragment + i / 2, pair = 4 * vector + 2 * half + i % 2;
          const unsigned word = reinterpret_cast<const unsigned*>(&pieces[column])[pair / (WORD_CODES / 2)];
          const Pair decoded = decoder.weights(word >> pair % (WORD_CODES / 2) * BITS, terms[column]);
          weights[i / 2][i % 2] = is_inside ? decoded : pair_of(0, 0);
        }
#pragma unroll
        for (int tile = 0; tile < ROW_TILES; ++tile)
          mma(sums[fragment][tile], weights[0], weights[1], activations[tile].at + 2 * half);
      }
  }
}

// Add up the parts of the warps and of the cluster's blocks, always in the same order, and store the results.
DEVICE void finish(float* parts, Sums& sums, const Tensors& tensors, const Place& place, int rows) {
  constexpr int pitch = TILE_COLUMNS + 4, results = TILE_ROWS * TILE_COLUMNS;
  __syncthreads();  // the parts take the place of the ring
#pragma unroll
  for (int fragment = 0; fragment < FRAGMENTS; ++fragment)
#pragma unroll
    for (int tile = 0; tile < ROW_TILES; ++tile)
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float sum = sums[fragment][tile][i];
        if (!USES_MMA) {
          sum += sums[fragment][tile][i ^ 1];
          sum += __shfl_xor_sync(~0u, sum, 1), sum += __shfl_xor_sync(~0u, sum, 2);
        }
        const int row = 8 * tile + 2 * place.piece + i % 2, column = place.column + 16 * fragment + i / 2 * 8;
        if (row < TILE_ROWS) parts[(place.depth_warp * TILE_ROWS + row) * pitch + column] = sum;
      }
  SPLITS > 1 ? cluster_sync() : __syncthreads();
  constexpr int share = (results + SPLITS - 1) / SPLITS;
  for (int index = place.rank * share + threadIdx.x; index < min((place.rank + 1) * share, results); index += THREADS) {
    const int row = index / TILE_COLUMNS, column = index % TILE_COLUMNS;
    float total = 0;
#pragma unroll
    for (int part = 0; part < SPLITS * DEPTH_WARPS; ++part)
      total += from_block(parts + (part % DEPTH_WARPS * TILE_ROWS + row) * pitch + column, part / DEPTH_WARPS);
    if (place.first_row + row < rows && place.first_column + column < COLUMNS)
      *result_at(tensors, place.first_row + row, place.first_column + column) =
          finished(tensors, place.first_row + row, place.first_column + column, total);
  }
  if (SPLITS > 1) cluster_sync();  // no block may end while another reads its memory
}

template <class Addresses> DEVICE void run(char* shared, int rows, Addresses addresses) {
  Activations* activations = reinterpret_cast<Activations*>(shared + ACTIVATIONS_AT);
  Terms* terms = reinterpret_cast<Terms*>(shared + TERMS_AT);
  const Place place(rows);
  const Tensors early = addresses();
  const Ring ring(shared, early, place);
  admit_later_kernels();
  if (WEIGHTS_ARE_CONSTANT) ring.fill(place);
  prefetch_small_constants(early);
  if (WEIGHTS_ARE_CONSTANT) stage_terms(terms, early, place.first_column, place.chunk_start(0));
  ring.prefetch(place, WEIGHTS_ARE_CONSTANT ? SLOTS : 0);

  await_earlier_kernels();
  const Tensors tensors = addresses();
  if (!WEIGHTS_ARE_CONSTANT) ring.fill(place);
  const Decoder decoder(tensors);
  RowTotals totals;
  totals.compute(tensors, place.first_row, rows, reinterpret_cast<float*>(shared + ROW_SUMS_AT));

  Sums sums = {};
#pragma unroll 1
  for (int chunk = 0; chunk < CHUNKS; ++chunk) {
    const int start = place.chunk_start(chunk);
    if (chunk) __syncthreads();
    if (chunk || !WEIGHTS_ARE_CONSTANT) stage_terms(terms, tensors, place.first_column, start);
    stage_activations(activations, tensors, totals, place.first_row, rows, start);
    __syncthreads();
#pragma unroll(BITS == 4 ? 2 : 4)
    for (int within = 0; within < RUN; ++within) {
      const int turn = chunk * RUN + within, step = place.depth_warp * RUN + within;
      const int depth = start + step * STEP_CODES + place.piece * PIECE_CODES;
      await_copies<SLOTS - 1>();
      if (STEPS == SPLITS * DEPTH_WARPS * WARP_STEPS || start / STEP_CODES + step < STEPS) {
        uint4 pieces[2 * FRAGMENTS];
        Terms own[2 * FRAGMENTS];
#pragma unroll
        for (int i = 0; i < 2 * FRAGMENTS; ++i) {
          pieces[i] = ring.at(turn, i);
          if (HAS_TERMS) own[i] = terms[(place.column + 8 * i) * TERM_PITCH + min(depth, DEPTH - 1) / GROUP - start / GROUP];
        }
        const Activations* staged = activations + step * 4 * PIECE_VECTORS + place.piece;
        add_step(sums, decoder, pieces, own, staged, DEPTH % STEP_CODES == 0 || depth < DEPTH);
      }
      ring.fetch(place, turn + SLOTS);
    }
  }
  finish(reinterpret_cast<float*>(shared), sums, tensors, place, rows);
}
