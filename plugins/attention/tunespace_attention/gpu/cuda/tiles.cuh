// A tile is TILE_ROWS rows of one batch, with the keys that any of them sees.
//
// PACKED heads that share their keys also share tiles: their rows are interleaved, position by position.

constexpr int PACKS = GROUP / PACKED;
constexpr bool ROWS_FILL_TILES = POSITIONS_FACTOR * PACKED % TILE_ROWS == 0;

DEVICE int packed_rows() { return position_count() * PACKED; }
DEVICE int row_tiles() { return ceil_div(packed_rows(), TILE_ROWS); }
DEVICE int tile_count() { return batch_count() * PACKS * row_tiles(); }

struct alignas(16) Tile {
  int batch, first_head, first_row;
  int first, end;  // of the keys
  int has_holes;   // whether the mask of the keys hides any between those

  DEVICE bool has_row(int row) const { return ROWS_FILL_TILES || first_row + row < packed_rows(); }

  // Rows past the end repeat the last one, so that whatever they load is there.
  DEVICE Place place(int row) const {
    const unsigned packed = has_row(row) ? first_row + row : packed_rows() - 1;
    return {batch, first_head + int(packed % PACKED), int(packed / PACKED)};
  }

  // Where the first block of keys starts. It is even, so that a score can load two neighbours at once.
  DEVICE int start() const { return HAS_FIRST ? first & ~1 : first; }

  // Tiles come in sections of SECTION batches, whose keys stay in the cache together. Within a section the tiles with
  // the most keys come first. With ZIGZAG, every other section runs the other way, and the last one ends short.
  DEVICE void locate(unsigned index) {
    const unsigned section_tiles = SECTION * PACKS * row_tiles(), odd = (batch_count() - 1) % SECTION + 1;
    const unsigned odd_tiles = odd * PACKS * row_tiles();  // the section that may be smaller comes first
    const bool is_odd = odd != SECTION && index < odd_tiles;
    const unsigned padded = is_odd ? index : index + (section_tiles - odd_tiles);
    const unsigned section = padded / section_tiles, within = padded % section_tiles;
    const unsigned rank = is_odd ? within / (odd * PACKS) : within / (SECTION * PACKS);
    const unsigned pack = within - rank * (is_odd ? odd : SECTION) * PACKS;
    const bool turns_back = ZIGZAG && (ceil_div(batch_count(), SECTION) - 1 - section) % 2;
    batch = (is_odd ? 0 : section * SECTION - (SECTION - odd)) + pack / PACKS;
    first_head = pack % PACKS * PACKED;
    first_row = (LAST_IS_LONGEST != turns_back ? row_tiles() - 1 - rank : rank) * TILE_ROWS;
  }

  // A whole warp finds the range of keys that the rows see between them.
  DEVICE void find_keys(const Inputs& in) {
    first = key_count(), end = 0, has_holes = false;
#pragma unroll
    for (int row = 0; row < TILE_ROWS; row += 32) {
      const Place at = place((row + threadIdx.x % 32) % TILE_ROWS);
      const int own_first = first_key(in, at), own_end = end_key(in, at);
      if (own_first < own_end) first = min(first, own_first), end = max(end, own_end);
    }
    first = __reduce_min_sync(ALL_LANES, first), end = __reduce_max_sync(ALL_LANES, end);
    if (first >= end) first = end = 0;
  }

  // A whole warp narrows the range to the keys that the mask of the keys leaves.
  DEVICE void trim_keys(const Inputs& in) {
    if constexpr (HAS_KEY_MASK) {
      int lowest = key_count(), highest = -1, count = 0;
#pragma unroll 8
      for (int key = first + threadIdx.x % 32; key < end; key += 32)
        if (is_seen(in, place(0), key)) lowest = min(lowest, key), highest = key, ++count;
      first = __reduce_min_sync(ALL_LANES, lowest), end = __reduce_max_sync(ALL_LANES, highest) + 1;
      if (first >= end) first = end = 0;
      has_holes = __reduce_add_sync(ALL_LANES, count) != end - first;
    }
  }
};
