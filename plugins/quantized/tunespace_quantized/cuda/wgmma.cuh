// The kernel for many rows. One thread loads codes and activations by TMA, and warpgroups decode and multiply.
//
// wgmma can take its left operand from registers, so the weights are that one, and never return to shared memory.
// A *unit* is 32 of the depth. A warpgroup decodes the next unit while the tensor cores work on the last.
constexpr int CONSUMERS = THREADS, UNITS = STEP / 32;
constexpr int LINE_BYTES = STEP * BITS / 8, BOX_BYTES = TILE_ROWS * 128;  // a box has 64 of the depth
constexpr int ACTIVATION_BYTES = STEP / 64 * BOX_BYTES, STAGE_BYTES = ACTIVATION_BYTES + TILE_COLUMNS * LINE_BYTES;
constexpr int STEPS = DEPTH / STEP;
constexpr int STRIP = IS_DEALT ? 16 : 1;  // columns whose codes are one line to TMA
constexpr int STEP_RUNS = STEP / TERM_RUN;  // runs of the depth, in a step, that each have their own terms

struct Ring {
  char* memory;
  unsigned start;
  int stage = 0, parity = 0;

  DEVICE Ring(char* shared) : memory(shared + (-shared_address(shared) & 1023)), start(shared_address(memory)) {}
  DEVICE unsigned filled(int which) const { return start + BARRIERS_AT + 16 * which; }
  DEVICE unsigned emptied(int which) const { return filled(which) + 8; }
  DEVICE unsigned received() const { return filled(STAGES); }
  DEVICE void advance() { parity ^= ++stage == STAGES, stage = stage == STAGES ? 0 : stage; }
};

// A block's tiles. Those that run at the same time have neighbouring rows in bands, and so share both operands.
struct Tiles {
  int row_tiles, index = blockIdx.x / SPLITS, rank = blockIdx.x % SPLITS;
  int first_step = rank * STEPS / SPLITS, end_step = (rank + 1) * STEPS / SPLITS;

  DEVICE Tiles(int rows) : row_tiles((rows + TILE_ROWS - 1) / TILE_ROWS) {}
  DEVICE bool remain() const { return index < row_tiles * COLUMN_TILES; }
  DEVICE void advance() { index += gridDim.x / SPLITS; }
  DEVICE int band() const { return index / (BAND * COLUMN_TILES); }
  DEVICE int height() const { return min(BAND, row_tiles - band() * BAND); }
  DEVICE int first_row() const { return (band() * BAND + index % (BAND * COLUMN_TILES) % height()) * TILE_ROWS; }
  DEVICE int column_tile() const { return index % (BAND * COLUMN_TILES) / height(); }
  DEVICE int first_column() const { return start_of_tile(column_tile()); }
  DEVICE int end_column() const { return min(start_of_tile(column_tile() + 1), COLUMNS); }
};

DEVICE void produce(Ring ring, Tiles tiles, TensorMap activations, TensorMap codes) {
  const auto load_codes = [&](int stage, int step, int column) {
    barrier_expect(ring.filled(stage), ACTIVATION_BYTES + BOX_LINES * LINE_BYTES);
    load_box(codes, ring.start + stage * STAGE_BYTES + ACTIVATION_BYTES, ring.filled(stage),
             step * (STRIP * LINE_BYTES / 4), column / STRIP);
  };
  // More than two stages of codes would hold up the first activations.
  int early = WEIGHTS_ARE_CONSTANT ? min(2, tiles.end_step - tiles.first_step) : 0;
  for (int stage = 0; stage < early; ++stage) load_codes(stage, tiles.first_step + stage, tiles.first_column());
  await_earlier_kernels();
  for (; tiles.remain(); tiles.advance()) {
    const int row = tiles.first_row(), column = tiles.first_column();
    for (int step = tiles.first_step; step < tiles.end_step; ++step, ring.advance()) {
      barrier_wait(ring.emptied(ring.stage), ring.parity ^ 1);
      early ? void(--early) : load_codes(ring.stage, step, column);
#pragma unroll
      for (int box = 0; box < STEP / 64; ++box)
        load_box(activations, ring.start + ring.stage * STAGE_BYTES + box * BOX_BYTES, ring.filled(ring.stage),
                 step * STEP + 64 * box, row);
    }
  }
}

// A thread may give wgmma any two columns. It takes neighbours, so that their results are stored together.
DEVICE int own_column(int slab) { return (threadIdx.x / 128 * SLABS + slab) * 64 + threadIdx.x % 128 / 4 * 2; }

struct StepTerms {
  Terms of[STEP_RUNS][SLABS][2];
};

// Where a thread finds the terms of its columns: in shared memory if they are staged, and else in their tensors.
struct TermSource {
  const Tensors& tensors;
  const Terms* staged;
  int columns[SLABS][2];

  DEVICE TermSource(const Tensors& tensors, const Ring& ring, const Tiles& tiles) : tensors(tensors) {
    staged = reinterpret_cast<const Terms*>(ring.memory + TERMS_AT) + own_column(0) * TERM_PITCH - tiles.first_step * STEP / GROUP;
#pragma unroll
    for (int i = 0; i < 2 * SLABS * !STAGES_TERMS; ++i)
      columns[i / 2][i % 2] = kept(min(tiles.first_column() + own_column(i / 2) + i % 2, COLUMNS - 1));
  }

  DEVICE StepTerms at(unsigned step) const {
    StepTerms terms;
#pragma unroll
    for (int i = 0; i < STEP_RUNS * SLABS * 2 * HAS_TERMS; ++i) {
      const int run = i / (2 * SLABS), slab = i / 2 % SLABS, side = i % 2, group = (step * STEP + run * TERM_RUN) / GROUP;
      terms.of[run][slab][side] =
          STAGES_TERMS ? staged[(64 * slab + side) * TERM_PITCH + group] : terms_of(tensors, columns[slab][side], group);
    }
    return terms;
  }
};

// Terms that are not staged are loaded only one step ahead, which hides the wait for the L2 cache but not that for memory.
DEVICE void prefetch_first_terms(const Tensors& tensors, const Tiles& tiles) {
  const int first = tiles.first_step * STEP / GROUP, count = (tiles.end_step * STEP - 1) / GROUP + 1 - first;
  const int first_column = tiles.first_column(), columns = tiles.end_column() - first_column;
  // This reaches each 32 bytes of 16-bit terms, whether they lie along the groups or along the columns.
  for (int column = threadIdx.x; column < columns; column += CONSUMERS)
    for (int group = -(column % 8); group < count + 7; group += 8)
      prefetch_terms(tensors, first_column + column, first + max(0, min(group, count - 1)));
}

using Fragments = unsigned[2][SLABS][4];

// A thread's codes. Of each 8 it needs the two from `2 * (lane % 4)` on. Where they are dealt, a piece has only those.
struct Codes {
  static constexpr int UNIT_PIECES = IS_DEALT ? 1 : BITS / 4, PIECE_UNITS = IS_DEALT ? 16 / BITS : 1;
  unsigned offsets[2], quarter = threadIdx.x % 4;
  Vector<uint4, UNIT_PIECES> pieces[SLABS][2];

  DEVICE Codes() {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const unsigned line = (own_column(0) + side) * LINE_BYTES, swizzle = line / 128 % (LINE_BYTES / 16);
      offsets[side] = kept(line + 16 * (IS_DEALT ? quarter : swizzle));
    }
  }

  DEVICE void load(const char* stage, int unit) {
    if (unit % PIECE_UNITS) return;
#pragma unroll
    for (int i = 0; i < SLABS * 2 * UNIT_PIECES; ++i) {
      const int slab = i / (2 * UNIT_PIECES), side = i / UNIT_PIECES % 2;
      const int piece = IS_DEALT ? unit / PIECE_UNITS * 4 : unit * UNIT_PIECES + i % UNIT_PIECES;
      pieces[slab][side].at[i % UNIT_PIECES] =
          *reinterpret_cast<const uint4*>(stage + slab * 64 * LINE_BYTES + (offsets[side] ^ 16 * piece));
    }
  }

  // The thread's two of one of a unit's four runs of 8 codes are pair `place_of(...)` of this word.
  DEVICE unsigned word(int slab, int side, int unit, int eight) const {
    const unsigned* words = reinterpret_cast<const unsigned*>(&pieces[slab][side]);
    if (IS_DEALT) return words[(unit % PIECE_UNITS * 4 + eight) / (16 / BITS)];
    if (BITS == 4) return __byte_perm(words[eight], words[eight] >> 4, 0x400 + quarter * 0x101);
    return __byte_perm(words[BITS / 4 * eight], words[BITS / 4 * eight + BITS / 8], 0x100 + quarter * 0x202);
  }

  static DEVICE int place_of(int eight) { return IS_DEALT ? eight % (16 / BITS) : 0; }
};

template <bool TAKES_SHORTCUT>
DEVICE void decode_unit(Fragments& weights, const Decoder& decoder, const Codes& codes, int unit, const StepTerms& terms) {
#pragma unroll
  for (int i = 0; i < 8 * SLABS; ++i) {
    const int slab = i / 8, eight = i / 2 % 4, side = i % 2;
    const Pair pair = decoded_pair<TAKES_SHORTCUT>(
        decoder, codes.word(slab, side, unit, eight), Codes::place_of(eight), terms.of[unit * 32 / TERM_RUN][slab][side]);
    weights[eight / 2][slab][eight % 2 * 2 + side] = bits_of(pair);
  }
}

// The compiler does not know that wgmma uses its registers later. This keeps it from moving their other uses.
DEVICE void pin(Slab (&sums)[SLABS]) {
#pragma unroll
  for (int i = 0; i < SLABS * TILE_ROWS / 2; ++i) asm volatile("" : "+f"(sums[i % SLABS][i / SLABS])::"memory");
}

DEVICE void multiply_unit(Slab (&sums)[SLABS], Fragments& weights, unsigned activations, int unit) {
#pragma unroll
  for (int i = 0; i < 8 * SLABS; ++i) asm volatile("" : "+r"(weights[i % 2][i / 8][i / 2 % 4])::"memory");
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    // The lines of a box have 128 bytes and are swizzled, and groups of 8 of them are 1024 bytes apart.
    constexpr unsigned long long layout = 1ull << 16 | (1024ull >> 4) << 32 | 1ull << 62;
    const unsigned start = (activations & 0x3FFFF) + unit / 2 * BOX_BYTES + (unit % 2 * 2 + half) * 32;
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab) wgmma(sums[slab], weights[half][slab], layout | start >> 4);
  }
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <bool TAKES_SHORTCUT>
DEVICE void sum_tile(Slab (&sums)[SLABS], Ring& ring, const Tiles& tiles, const Tensors& tensors, const Decoder& decoder) {
  const TermSource source(tensors, ring, tiles);
  StepTerms next = source.at(tiles.first_step);
  Codes codes;
  Fragments weights[2 * UNFINISHED_UNITS];
  unsigned to_release = 0;
  pin(sums);
#pragma unroll 1
  for (int step = tiles.first_step; step < tiles.end_step; ++step, ring.advance()) {
    const StepTerms terms = next;
    next = source.at(min(step + 1, tiles.end_step - 1));
    barrier_wait(ring.filled(ring.stage), ring.parity);
#pragma unroll
    for (int unit = 0; unit < UNITS; ++unit) {
      codes.load(ring.memory + ring.stage * STAGE_BYTES + ACTIVATION_BYTES, unit);
      Fragments& own = weights[unit % (2 * UNFINISHED_UNITS)];
      decode_unit<TAKES_SHORTCUT>(own, decoder, codes, unit, terms);
      multiply_unit(sums, own, ring.start + ring.stage * STAGE_BYTES, unit);
      asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(UNFINISHED_UNITS) : "memory");
      if (unit == UNFINISHED_UNITS - 1 && to_release && threadIdx.x % 32 == 0) barrier_arrive(to_release);
    }
    to_release = ring.emptied(ring.stage);
  }
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  pin(sums);
  if (threadIdx.x % 32 == 0) barrier_arrive(to_release);
#pragma unroll
  for (int i = 0; i < SLABS * TILE_ROWS / 2 * TAKES_SHORTCUT; ++i) sums[i % SLABS][i / SLABS] *= SHRINKING;
}

DEVICE void store_pair(const Tensors& tensors, int row, int rows, int column, int end, float first, float second) {
  if (row >= rows || column >= end) return;
  const Result left = finished(tensors, row, column, first);
  if (STORES_PAIRS) {
    *reinterpret_cast<Vector<Result, 2>*>(result_at(tensors, row, column)) = {left, finished(tensors, row, column + 1, second)};
    return;
  }
  *result_at(tensors, row, column) = left;
  if (column + 1 < COLUMNS) *result_at(tensors, row, column + 1) = finished(tensors, row, column + 1, second);
}

// Of each 8 rows, a thread has four sums: the rows `2 * (lane % 4)` and the next, first for one column, then the other.
// Where blocks share the depth, each finishes some of those runs of 8 rows, and the others send it their sums.
constexpr int ROW_RUNS = TILE_ROWS / 8;

DEVICE void store_tile(Slab (&sums)[SLABS], const Ring& ring, const Tiles& tiles, const Tensors& tensors, int rows) {
  const int first_row = tiles.first_row() + threadIdx.x % 4 * 2, first_column = tiles.first_column();
  const int end = tiles.end_column();
  const auto store = [&](int run, int slab, float4 sum) {
    store_pair(tensors, first_row + 8 * run, rows, first_column + own_column(slab), end, sum.x, sum.z);
    store_pair(tensors, first_row + 8 * run + 1, rows, first_column + own_column(slab), end, sum.y, sum.w);
  };
  const auto received = [&](int run, int slab) {
    return reinterpret_cast<float4*>(ring.memory) + (run / SPLITS * SLABS + slab) * SPLITS * CONSUMERS + threadIdx.x;
  };
  if (SPLITS > 1) cluster_arrive(), cluster_wait();  // what is sent takes the place of the ring
#pragma unroll
  for (int i = 0; i < ROW_RUNS * SLABS; ++i) {
    const int run = i / SLABS, slab = i % SLABS;
    const float4 sum = {sums[slab][4 * run], sums[slab][4 * run + 1], sums[slab][4 * run + 2], sums[slab][4 * run + 3]};
    SPLITS > 1 ? send(sum, received(run, slab) + tiles.rank * CONSUMERS, ring.received(), run % SPLITS) : store(run, slab, sum);
  }
  if (SPLITS == 1) return;
  await_parts(ring.received(), ROW_RUNS, SLABS * sizeof(float4[CONSUMERS]));
#pragma unroll
  for (int i = 0; i < (ROW_RUNS + SPLITS - 1) / SPLITS * SLABS; ++i)
    if (const int run = i / SLABS * SPLITS + tiles.rank; run < ROW_RUNS)
      store(run, i % SLABS, sum_of<SPLITS>(received(run, i % SLABS), CONSUMERS));
}

template <class Addresses> DEVICE void consume(Ring ring, Tiles tiles, int rows, Addresses addresses) {
  HeldTerms held = {tiles.first_column(), tiles.first_step * STEP};
  const auto stage_terms = [&] {
    held.load(addresses());
    return held.store(reinterpret_cast<Terms*>(ring.memory + TERMS_AT), addresses());
  };
  constexpr bool stages_early = STAGES_TERMS && WEIGHTS_ARE_CONSTANT;
  bool takes_shortcut = stages_early && stage_terms();
  if (!stages_early) prefetch_first_terms(addresses(), tiles);
  await_earlier_kernels();
  if (STAGES_TERMS && !stages_early) takes_shortcut = stage_terms();
  const Tensors tensors = addresses();
  const Decoder decoder(tensors);
  for (; tiles.remain(); tiles.advance()) {
    Slab sums[SLABS] = {};
    if (takes_shortcut) sum_tile<HAS_SHORTCUT>(sums, ring, tiles, tensors, decoder);
    else sum_tile<false>(sums, ring, tiles, tensors, decoder);
    store_tile(sums, ring, tiles, tensors, rows);
  }
}

template <class Addresses>
DEVICE void run(char* shared, TensorMap activations, TensorMap codes, int rows, Addresses addresses) {
  Ring ring(shared);
  Tiles tiles(rows);
  if (threadIdx.x < STAGES) barrier_init(ring.filled(threadIdx.x), 1), barrier_init(ring.emptied(threadIdx.x), CONSUMERS / 32);
  if (SPLITS > 1) prepare_for_parts(ring.received());
  publish_barriers();
  __syncthreads();
  admit_later_kernels();
  // A shuffle tells the compiler that a warp stays together, so that it can keep descriptors in uniform registers.
  if (__shfl_sync(~0u, threadIdx.x / 128, 0) == WARPGROUPS) {
    if constexpr (MOVES_REGISTERS) asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (threadIdx.x == CONSUMERS) produce(ring, tiles, activations, codes);
  } else {
    if constexpr (MOVES_REGISTERS) asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    consume(ring, tiles, rows, addresses);
  }
}
