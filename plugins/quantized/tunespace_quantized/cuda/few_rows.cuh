// The kernel for few rows. Each thread streams its own pieces of the codes through a ring in shared memory.
//
// The weights are the matrix instruction's large operand, so one row wastes no more than its 8 narrow columns. The ring
// fills before the kernel waits for the one before it, so memory stays busy between the layers of a model.
constexpr int WARP_STEPS = CHUNKS * RUN, PIECES = DEPTH / PIECE_CODES;
constexpr int COLUMN_BYTES = PIECES * 16, STEPS = (PIECES + 3) / 4;

// Where a thread is. Of each fragment of 16 columns it has the columns `lane / 4` and 8 further on.
// The warps that share the depth take its steps in turn.
struct Place {
  int rank, first_row, first_column, end_column, depth_warp, column, piece;

  DEVICE Place(int rows) {
    const unsigned tile = blockIdx.x / SPLITS, row_tiles = (rows + TILE_ROWS - 1) / TILE_ROWS, warp = threadIdx.x / 32;
    rank = blockIdx.x % SPLITS, first_row = tile % row_tiles * TILE_ROWS;
    first_column = start_of_tile(tile / row_tiles), end_column = min(start_of_tile(tile / row_tiles + 1), COLUMNS);
    depth_warp = warp % DEPTH_WARPS, column = warp / DEPTH_WARPS * 16 * FRAGMENTS + threadIdx.x % 32 / 4;
    piece = threadIdx.x % 4;
  }

  DEVICE int chunk_start(int chunk) const { return (rank * CHUNKS + chunk) * CHUNK_CODES; }
  DEVICE int first_step() const { return rank * WARP_STEPS * DEPTH_WARPS + depth_warp; }

  // How many of a warp's turns come before the step `end`.
  DEVICE int turns_before(int end) const {
    constexpr bool are_whole = PIECES == 4 * SPLITS * DEPTH_WARPS * WARP_STEPS;
    return are_whole ? WARP_STEPS : min(WARP_STEPS, (end - first_step() + DEPTH_WARPS - 1) / DEPTH_WARPS);
  }
};

struct Ring {
  static constexpr int SLOT_BYTES = 2 * FRAGMENTS * THREADS * 16, STRIP = IS_DEALT ? 16 : 1;
  static constexpr int STEP_BYTES = 64 * STRIP, TURN_BYTES = STEP_BYTES * DEPTH_WARPS;
  unsigned first_slot, slot;
  const char* next[2 * FRAGMENTS];  // for each column, the first piece that has not been fetched
  int unfetched;

  DEVICE Ring(char* shared, const Tensors& tensors, const Place& place) {
    slot = first_slot = opaque_address(shared + threadIdx.x * 16);
    unfetched = place.turns_before((PIECES - place.piece + 3) / 4);
#pragma unroll
    for (int i = 0; i < 2 * FRAGMENTS; ++i) {
      const int column = min(place.first_column + place.column + 8 * i, place.end_column - 1);
      const char* strip = codes_in(tensors) + column / STRIP * size_t(STRIP * COLUMN_BYTES);
      next[i] = strip + place.first_step() * STEP_BYTES + column % STRIP * 64 + place.piece * 16;
    }
  }

  DEVICE unsigned at(int column) const { return slot + column * THREADS * 16; }

  // Start to fill the current slot, and go on to the next.
  DEVICE void fetch() {
#pragma unroll
    for (int i = 0; i < 2 * FRAGMENTS; ++i) {
      if (unfetched > 0) copy_piece<CODES_ARE_READ_ONCE>(at(i), next[i]);
      next[i] += TURN_BYTES;
    }
    commit_copies();
    --unfetched, slot = slot == first_slot + (SLOTS - 1) * SLOT_BYTES ? first_slot : slot + SLOT_BYTES;
  }

  DEVICE void fill() {
#pragma unroll
    for (int turn = 0; turn < SLOTS; ++turn) fetch();
  }

  // Ask the L2 cache for what will fill the ring. That is right even for codes that are still being written.
  DEVICE void prefetch(const Place& place) const {
    for (int turn = place.piece; turn < min(SLOTS, unfetched); turn += 4)
#pragma unroll
      for (int i = 0; i < 2 * FRAGMENTS; ++i) asm volatile("prefetch.global.L2 [%0];" ::"l"(next[i] + turn * TURN_BYTES));
  }
};

using Sums = float[FRAGMENTS][ROW_TILES][4];

template <bool TAKES_SHORTCUT>
DEVICE void add_step(
    Sums& sums, const Decoder& decoder, const uint4 (&pieces)[2 * FRAGMENTS],
    const Terms (&terms)[STEP_TERMS][2 * FRAGMENTS], const Activations* (&staged)[ROW_TILES], bool is_inside) {
#pragma unroll
  for (int vector = 0; vector < PIECE_VECTORS; ++vector) {
    Vector<Pair, 4> activations[ROW_TILES];
#pragma unroll
    for (int tile = 0; tile < ROW_TILES; ++tile) activations[tile] = staged_pairs(staged[tile] + 4 * vector);
#pragma unroll
    for (int column = 0; column < 2 * FRAGMENTS; column += 2)
      add_vector<TAKES_SHORTCUT>(
          sums[column / 2], decoder, vector, pieces + column, terms[vector % STEP_TERMS] + column, activations, is_inside);
  }
}

template <bool TAKES_SHORTCUT>
DEVICE void add_chunk(
    Sums& sums, const Decoder& decoder, Ring& ring, const Place& place, int chunk, const Activations* activations,
    const Terms* terms) {
  constexpr int turn_codes = DEPTH_WARPS * STEP_CODES;
  constexpr bool has_whole_groups = GROUPS > 1 && turn_codes % GROUP == 0;  // in a turn, so that a pointer can follow them
  const unsigned start = place.chunk_start(0), first = place.chunk_start(chunk) + place.depth_warp * STEP_CODES;
  const Activations* staged[ROW_TILES];
#pragma unroll
  for (int tile = 0; tile < ROW_TILES; ++tile) staged[tile] = activations + kept(first_vector(tile, place.depth_warp));
  unsigned depth = first + (IS_DEALT ? 0 : place.piece * PIECE_CODES);
  terms += kept(place.column * TERM_PITCH + (has_whole_groups ? (depth - start) / GROUP : 0));
  const int turns = min(RUN, place.turns_before(STEPS) - chunk * RUN);
#pragma unroll(FRAGMENTS * ROW_TILES * (BITS == 16 ? 1 : 4) > 4 ? 1 : 2)
  for (int turn = 0; turn < turns; ++turn, depth += turn_codes) {
    uint4 pieces[2 * FRAGMENTS];
    Terms own[STEP_TERMS][2 * FRAGMENTS];
    await_copies<SLOTS - 1>();
#pragma unroll
    for (int i = 0; i < 2 * FRAGMENTS; ++i) {
      pieces[i] = piece_at(ring.at(i));
#pragma unroll
      for (int set = 0; set < STEP_TERMS * HAS_TERMS; ++set) {
        const unsigned anywhere = min(depth + 32 * set, DEPTH - 1) / GROUP - start / GROUP;
        const unsigned further = STEP_CODES % GROUP ? (depth % GROUP + 32 * set) / GROUP : 32 * set / GROUP;
        own[set][i] = terms[8 * i * TERM_PITCH + (has_whole_groups ? (set ? further : 0) : anywhere)];
      }
    }
    add_step<TAKES_SHORTCUT>(sums, decoder, pieces, own, staged, DEPTH % STEP_CODES == 0 || depth < DEPTH);
    ring.fetch();
    terms += has_whole_groups ? turn_codes / GROUP : 0;
#pragma unroll
    for (int tile = 0; tile < ROW_TILES; ++tile) staged[tile] += turn_codes / 8;
  }
}

// Without matrix units, four lanes each have two chains of every sum. The first lane gets the whole of it.
DEVICE void join_chains(Sums& sums) {
#pragma unroll
  for (int i = 0; i < 2 * FRAGMENTS; ++i) {
    float* chains = sums[i / 2][0] + i % 2 * 2;
    chains[0] += chains[1];
    chains[0] += __shfl_xor_sync(~0u, chains[0], 1), chains[0] += __shfl_xor_sync(~0u, chains[0], 2);
  }
}

template <class Addresses> DEVICE void run(char* shared, int rows, Addresses addresses) {
  Activations* activations = reinterpret_cast<Activations*>(shared + ACTIVATIONS_AT);
  Terms* terms = reinterpret_cast<Terms*>(shared + TERMS_AT);
  const Place place(rows);
  const Tensors early = addresses();
  Ring ring(shared, early, place);
  HeldTerms held_terms = {place.first_column, place.chunk_start(0)};
  admit_later_kernels();
  WEIGHTS_ARE_CONSTANT ? (held_terms.load(early), ring.fill()) : ring.prefetch(place);
  prefetch_small_constants(early);
  prepare_totals(shared);

  await_earlier_kernels();
  const Tensors tensors = addresses();
  if (!WEIGHTS_ARE_CONSTANT) held_terms.load(tensors), ring.fill();
  const Decoder decoder(tensors);
  const RowTotals totals = {reinterpret_cast<float*>(shared + ROW_SUMS_AT)};
  totals.compute(tensors, place.first_row, rows);

  // Two chunks alternate in shared memory, and the next is in registers while one is multiplied.
  Sums sums = {};
  Held held;
  held.load(tensors, totals, place.first_row, rows, place.chunk_start(0));
  const bool takes_shortcut = held_terms.store(terms, tensors);
#pragma unroll 1
  for (int chunk = 0; chunk < CHUNKS; ++chunk) {
    Activations* staged = activations + chunk % 2 * TILE_ROWS * ROW_VECTORS;
    held.store(staged, place.chunk_start(chunk));
    __syncthreads();
    if (chunk + 1 < CHUNKS) held.load(tensors, totals, place.first_row, rows, place.chunk_start(chunk + 1));
    if (takes_shortcut) add_chunk<HAS_SHORTCUT>(sums, decoder, ring, place, chunk, staged, terms);
    else add_chunk<false>(sums, decoder, ring, place, chunk, staged, terms);
  }
  if (!USES_MMA) join_chains(sums);
  __syncthreads();  // the parts take the place of the ring
  const int first_part = place.depth_warp * PARTS + place.column / 16 * ROW_TILES;
  leave_sums(reinterpret_cast<float4*>(shared) + 32 * first_part, sums, takes_shortcut);
  store_totals<DEPTH_WARPS>(shared, PARTS * PART_BYTES, tensors, place, rows);
}
