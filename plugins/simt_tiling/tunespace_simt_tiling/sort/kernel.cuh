// A merge sort in which every entry finds its own place. An entry holds its position, so no two are equal.

struct PackedEntry {  // for a key of 32 bits: one comparison covers the key and the position
  int64_t bits;
  DEVICE static PackedEntry of(Key key, int position) {
    const int64_t centred = Key(-1) < Key(0) ? int64_t(key) : int64_t(key) - (int64_t(1) << 31);
    return {centred * (int64_t(1) << 32) + position};
  }
  DEVICE int position() const { return int(bits & 0x7FFFFFFF); }
  DEVICE bool operator<(PackedEntry other) const { return bits < other.bits; }
};

struct WideEntry {
  Key key;
  int64_t at;
  DEVICE static WideEntry of(Key key, int position) { return {key, position}; }
  DEVICE int position() const { return int(at); }
  DEVICE bool operator<(WideEntry other) const { return key < other.key || (key == other.key && at < other.at); }
};

using Entry = ENTRY;
constexpr int TILES_OF_A_ROW = (LENGTH + SPAN - 1) / SPAN, TILE = SPAN * ROWS_OF_A_TILE;

DEVICE int address_of(int row, int position) { return (row / INNER * LENGTH + position) * INNER + row % INNER; }

// A row consists of sorted runs, whose length is a power of two. Where does an entry go when two neighbours merge?
DEVICE int merged_place(const Entry* row, int length, int run, int at, Entry own) {
  const int other = (at & -run) ^ run, size = min(run, length - other);
  int smaller = 0;
#pragma unroll
  for (int step = run; step > 0; step /= 2)
    if (smaller + step <= size && row[other + smaller + step - 1] < own) smaller += step;
  return (at & ~run) + smaller;
}

// A tile is some short rows, or a span of a long one. Only short rows are finished here.
DEVICE void sort_tile(Entry* shared, const Key* keys, int64_t* positions, Entry* runs) {
  const int first_row = blockIdx.x / TILES_OF_A_ROW * ROWS_OF_A_TILE, start = blockIdx.x % TILES_OF_A_ROW * SPAN;
  const int length = min(SPAN, LENGTH - start), count = min(ROWS_OF_A_TILE, ROWS - first_row) * length;
  Entry *from = shared, *to = shared + TILE;
  for (int i = threadIdx.x; i < count; i += THREADS)
    from[i] = Entry::of(keys[address_of(first_row + i / SPAN, start + i % SPAN)], start + i % SPAN);
#pragma unroll
  for (int run = 1; run < SPAN; run *= 2) {
    __syncthreads();
#pragma unroll
    for (int turn = 0; turn < (TILE + THREADS - 1) / THREADS; ++turn)
      if (const int i = turn * THREADS + threadIdx.x, row = i / SPAN * SPAN; i < count)
        to[row + merged_place(from + row, length, run, i % SPAN, from[i])] = from[i];
    Entry* const merged = to;
    to = from, from = merged;
  }
  __syncthreads();
  for (int i = threadIdx.x; i < count; i += THREADS)
    if (TILES_OF_A_ROW == 1) positions[address_of(first_row + i / SPAN, i % SPAN)] = from[i].position();
    else runs[first_row * LENGTH + start + i] = from[i];
}

template <int RUN> DEVICE void merge_runs(const Entry* from, Entry* to, int64_t* positions) {
  const int i = blockIdx.x * THREADS + threadIdx.x, row = i / LENGTH;
  if (row >= ROWS) return;
  const Entry own = from[i];
  const int place = merged_place(from + row * LENGTH, LENGTH, RUN, i % LENGTH, own);
  if (RUN >= LENGTH - RUN) positions[address_of(row, place)] = own.position();
  else to[row * LENGTH + place] = own;
}
