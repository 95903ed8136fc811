// The kernel for a small batch. Each warp takes steps of the depth for all of the tile's strips of 16 columns.
//
// No two warps of a block need the same activations, and a warp holds its own in registers while the strips pass.
// So each warp fetches all that it reads, one step ahead, and the warps do not wait for each other on the way.
constexpr int STEPS = DEPTH / STEP_CODES, STRIP_STEP_BYTES = 1024;
constexpr int ROW_VECTORS = STEP_CODES / 8, ROW_BYTES = 16 * (ROW_VECTORS + 1);  // the gap spreads rows over the banks

struct Place {
  int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32, rank = blockIdx.x % SPLITS;
  int first_step = rank * STEPS / SPLITS, end_step = (rank + 1) * STEPS / SPLITS;  // of the block
  int turns = STEPS % (SPLITS * WARPS) ? (end_step - first_step - warp + WARPS - 1) / WARPS : STEPS / (SPLITS * WARPS);
  int first_row, first_column, end_column, own_step;

  DEVICE Place(int rows) {
    const unsigned tile = blockIdx.x / SPLITS, row_tiles = (rows + TILE_ROWS - 1) / TILE_ROWS;
    first_row = tile % row_tiles * TILE_ROWS;
    first_column = start_of_tile(tile / row_tiles), end_column = min(start_of_tile(tile / row_tiles + 1), COLUMNS);
    // Blocks start at different steps, so that they do not all ask the L2 cache for the same activations at once.
    own_step = first_step + warp + tile / row_tiles % max(turns, 1) * WARPS;
  }

  DEVICE int step_after(int step) const { return step + WARPS < end_step ? step + WARPS : first_step + warp; }
};

// A warp's shared memory has one step of each strip's codes, and then one step of the activations.
// Each fetch is one group of copies, and groups complete in order.
struct StagedCodes {
  static constexpr int FEWEST = (COLUMNS + 15) / 16 / COLUMN_TILES;  // strips in a tile; some tiles have one more
  unsigned own;
  const char* next;
  bool has_more;  // the sums of whatever lies in the place of a missing strip are never stored

  DEVICE StagedCodes(char* memory, const Tensors& tensors, const Place& place) {
    own = opaque_address(memory + 16 * place.lane), has_more = place.end_column - place.first_column > 16 * FEWEST;
    next = codes_in(tensors) + (place.first_column / 16 * size_t(STEPS) + place.own_step) * STRIP_STEP_BYTES + 16 * place.lane;
  }

  DEVICE void advance(int steps) { next += steps * STRIP_STEP_BYTES; }

  DEVICE void fetch(int strip, bool is_needed) const {
    const char* from = next + strip * size_t(STEPS * STRIP_STEP_BYTES);
    if (is_needed && (strip < FEWEST || (strip == FEWEST && has_more)))
#pragma unroll
      for (int side = 0; side < 2; ++side) copy_piece<CODES_ARE_READ_ONCE>(at(strip, side), from + 512 * side);
    commit_copies();
  }

  DEVICE unsigned at(int strip, int side) const { return own + strip * STRIP_STEP_BYTES + 512 * side; }
};

struct StagedActivations {
  unsigned to, first_read;
  const Element* next;
  int rows_left;  // from this lane's first on

  DEVICE StagedActivations(char* memory, const Tensors& tensors, const Place& place, int rows) {
    const unsigned start = shared_address(memory) + STRIPS * STRIP_STEP_BYTES, lane = threadIdx.x % 32;
    const int row = lane / ROW_VECTORS, vector = lane % ROW_VECTORS;
    to = start + row * ROW_BYTES + 16 * vector, first_read = start + lane % 8 * ROW_BYTES + lane / 8 * 16;
    next = activation_at(tensors, place.first_row + row, place.own_step * STEP_CODES + 8 * vector);
    rows_left = min(TILE_ROWS, rows - place.first_row) - row;
  }

  DEVICE void advance(int steps) { next += steps * STEP_CODES; }

  // The rows that a tile lacks keep whatever lies in their place, which reaches no other row's sums.
  DEVICE void fetch(bool is_needed) const {
#pragma unroll
    for (int row = 0; row < TILE_ROWS; row += 32 / ROW_VECTORS)
      if (is_needed && row < rows_left) copy_piece<false>(to + row * ROW_BYTES, next + row * ACTIVATION_STRIDE);
    commit_copies();
  }

  DEVICE void read(Vector<Pair, 4> (&pairs)[PIECE_VECTORS][ROW_TILES]) const {
    __syncwarp();
#pragma unroll
    for (int i = 0; i < PIECE_VECTORS * ROW_TILES; ++i)
      pairs[i / ROW_TILES][i % ROW_TILES] = dealt_pairs(first_read + i % ROW_TILES * 8 * ROW_BYTES + i / ROW_TILES * 64);
    __syncwarp();
  }
};

// Adds up a warp's products, and leaves the sums in its shared memory.
template <bool TAKES_SHORTCUT>
DEVICE void sum_steps(
    float4* parts, StagedCodes codes, StagedActivations staged, const Terms* terms, const Decoder& decoder, const Place& place) {
  float sums[STRIPS][ROW_TILES][4] = {};
  terms += kept(place.lane / 4 * TERM_PITCH);
#pragma unroll 1
  for (int left = place.turns, step = place.own_step; left > 0; --left) {
    Vector<Pair, 4> activations[PIECE_VECTORS][ROW_TILES];
    const unsigned depth = step * STEP_CODES - place.first_step * STEP_CODES / GROUP * GROUP;  // from the first terms' on
    const int jump = place.step_after(step) - step;
    step += jump, codes.advance(jump), staged.advance(jump);
    await_copies<STRIPS - 1>();  // which are the activations and the first strip
    staged.read(activations);
    staged.fetch(left > 1);
#pragma unroll
    for (int strip = 0; strip < STRIPS; ++strip) {
      if (strip) await_copies<STRIPS>();
      const uint4 pieces[2] = {piece_at(codes.at(strip, 0)), piece_at(codes.at(strip, 1))};
      Terms own[STEP_TERMS][2];
#pragma unroll
      for (int i = 0; i < 2 * STEP_TERMS * HAS_TERMS; ++i)
        own[i / 2][i % 2] = terms[(16 * strip + i % 2 * 8) * TERM_PITCH + (depth + i / 2 * 32) / GROUP];
      codes.fetch(strip, left > 1);
#pragma unroll
      for (int vector = 0; vector < PIECE_VECTORS; ++vector)
        add_vector<TAKES_SHORTCUT>(sums[strip], decoder, vector, pieces, own[vector % STEP_TERMS], activations[vector], true);
    }
  }
  leave_sums(parts, sums, TAKES_SHORTCUT);
}

template <class Addresses> DEVICE void run(char* shared, int rows, Addresses addresses) {
  const Place place(rows);
  char* own = shared + place.warp * WARP_BYTES;
  Terms* terms = reinterpret_cast<Terms*>(shared + TERMS_AT);
  const StagedCodes codes(own, addresses(), place);
  HeldTerms held_terms = {place.first_column, place.first_step * STEP_CODES};
  const auto fetch_weights = [&] {
    held_terms.load(addresses());
#pragma unroll
    for (int strip = 0; strip < STRIPS; ++strip) codes.fetch(strip, place.turns > 0);
  };
  admit_later_kernels();
  if (WEIGHTS_ARE_CONSTANT) fetch_weights();
  prepare_totals(shared);

  await_earlier_kernels();
  const Tensors tensors = addresses();
  if (!WEIGHTS_ARE_CONSTANT) fetch_weights();
  const StagedActivations activations(own, tensors, place, rows);
  activations.fetch(place.turns > 0);
  const Decoder decoder(tensors);
  const bool takes_shortcut = held_terms.store(terms, tensors);
  await_copies<0>();
  if (takes_shortcut) sum_steps<HAS_SHORTCUT>(reinterpret_cast<float4*>(own), codes, activations, terms, decoder, place);
  else sum_steps<false>(reinterpret_cast<float4*>(own), codes, activations, terms, decoder, place);
  store_totals<WARPS>(shared, WARP_BYTES, tensors, place, rows);
}
