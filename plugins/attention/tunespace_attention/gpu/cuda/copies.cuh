// Shared memory of the mma.sync kernel: the tile's queries, and a ring that holds blocks of keys and of values in turn.
// Each row is padded by 16 bytes, so that ldmatrix finds eight rows in different banks.

constexpr int THREADS = 32 * ROW_WARPS * KEY_WARPS;
constexpr int DEPTH_STEPS = ceil_div(DEPTH, 16), COLUMN_STEPS = ceil_div(COLUMNS, 16);
constexpr int Q_PITCH = 32 * DEPTH_STEPS + 16, V_PITCH = 32 * COLUMN_STEPS + 16;  // keys have the pitch of queries
constexpr int SLOT_BYTES = TILE_KEYS * (Q_PITCH > V_PITCH ? Q_PITCH : V_PITCH);

// The block copies ROWS rows of WIDTH elements, 16 bytes at a time. Rows from `valid` on, and the columns that fill
// up the last 16, become zeros.
template <int ROWS, int WIDTH, int PITCH, class Source> DEVICE void copy_rows(unsigned to, int valid, Source source) {
  constexpr int PIECES = 2 * ceil_div(WIDTH, 16), ACROSS = PIECES <= 4 ? 4 : PIECES <= 8 ? 8 : PIECES <= 16 ? 16 : 32;
  constexpr int DOWN = THREADS / ACROSS;
  const int piece = threadIdx.x % ACROSS, own = threadIdx.x / ACROSS;
  if (PIECES < ACROSS && piece >= PIECES) return;
  const int rows = WIDTH % 16 == 0 || 8 * piece < WIDTH ? valid - own : 0;
  to += own * PITCH + 16 * piece;
  if (rows > ROWS - DOWN && ROWS % DOWN == 0) {
#pragma unroll
    for (int row = 0; row < ROWS; row += DOWN)
      asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;"
                   ::"r"(to + row * PITCH), "l"(source(own, row) + 8 * piece) : "memory");
    return;
  }
#pragma unroll
  for (int row = 0; row < ROWS; row += DOWN)
    if (ROWS % DOWN == 0 || own + row < ROWS)
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                   ::"r"(to + row * PITCH), "l"(row < rows ? source(own, row) + 8 * piece : source(0, 0)),
                   "r"(row < rows ? 16 : 0) : "memory");
}

struct Ring {
  const unsigned memory;
  const Element *const keys, *const values;
  const int end;
  int next_key;  // of the block to load next
  unsigned loading = 0, reading = 0;

  template <bool OF_VALUES> DEVICE void load() {
    const int stride = OF_VALUES ? value_stride() : key_stride();
    if (next_key < end) {
      const Element* const block = (OF_VALUES ? values : keys) + next_key * stride;
      copy_rows<TILE_KEYS, OF_VALUES ? COLUMNS : DEPTH, OF_VALUES ? V_PITCH : Q_PITCH>(
          memory + loading * SLOT_BYTES, end - next_key,
          [&](int own, int row) { return block + own * stride + ptrdiff_t(row) * stride; });
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
    loading = loading + 1 == SLOTS ? 0 : loading + 1;
    if (OF_VALUES) next_key += TILE_KEYS;
  }

  DEVICE void fill() {
#pragma unroll
    for (int slot = 0; slot < SLOTS - 1; ++slot)
      if (slot % 2) load<true>(); else load<false>();
  }

  // Waits for the next block, and returns its address. The slot that was read before gets new contents.
  template <bool OF_VALUES> DEVICE unsigned take() {
    await_oldest();
    load<(OF_VALUES + SLOTS - 1) % 2 == 1>();
    const unsigned address = memory + reading * SLOT_BYTES;
    reading = reading + 1 == SLOTS ? 0 : reading + 1;
    return address;
  }

  DEVICE void await_oldest() const {
    asm volatile("cp.async.wait_group %0;" ::"n"(SLOTS - 2) : "memory");
    __syncthreads();
  }
};
