// A tile is TILE_ROWS rows of one batch, with the keys that any of them sees.
//
// PACKED heads that share their keys also share tiles: their rows are interleaved, position by position.

constexpr int PACKS = GROUP / PACKED, PACKED_ROWS = POSITIONS * PACKED;
constexpr int ROW_TILES = ceil_div(PACKED_ROWS, TILE_ROWS), TILES = BATCHES * PACKS * ROW_TILES;

struct alignas(16) Tile {
  int batch, first_head, first_row;
  int first, end;  // of the keys
  int has_holes;   // whether the mask of the keys hides any between those

  DEVICE bool has_row(int row) const { return PACKED_ROWS % TILE_ROWS == 0 || first_row + row < PACKED_ROWS; }

  // Rows past the end repeat the last one, so that whatever they load is there.
  DEVICE Place place(int row) const {
    const unsigned packed = has_row(row) ? first_row + row : PACKED_ROWS - 1;
    return {batch, first_head + int(packed % PACKED), int(packed / PACKED)};
  }

  // Where the first block of keys starts. It is even, so that a score can load two neighbours at once.
  DEVICE int start() const { return HAS_FIRST ? first & ~1 : first; }

  // Tiles come in sections of SECTION batches, whose keys stay in the cache together. Within a section the tiles with
  // the most keys come first. With ZIGZAG, every other section runs the other way, and the last one ends short.
  DEVICE void locate(unsigned index) {
    constexpr unsigned SECTION_TILES = SECTION * PACKS * ROW_TILES, ODD = (BATCHES - 1) % SECTION + 1;
    constexpr unsigned ODD_TILES = ODD * PACKS * ROW_TILES;  // the section that may be smaller comes first
    const bool is_odd = ODD != SECTION && index < ODD_TILES;
    const unsigned padded = is_odd ? index : index + (SECTION_TILES - ODD_TILES);
    const unsigned section = padded / SECTION_TILES, within = padded % SECTION_TILES;
    const unsigned rank = is_odd ? within / (ODD * PACKS) : within / (SECTION * PACKS);
    const unsigned pack = within - rank * (is_odd ? ODD : SECTION) * PACKS;
    const bool turns_back = ZIGZAG && (ceil_div(BATCHES, SECTION) - 1 - section) % 2;
    batch = (is_odd ? 0 : section * SECTION - (SECTION - ODD)) + pack / PACKS;
    first_head = pack % PACKS * PACKED;
    first_row = (LAST_IS_LONGEST != turns_back ? ROW_TILES - 1 - rank : rank) * TILE_ROWS;
  }

  // A whole warp finds the range of keys that the rows see between them.
  DEVICE void find_keys(const Inputs& in) {
    first = KEYS, end = 0, has_holes = false;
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
      int lowest = KEYS, highest = -1, count = 0;
#pragma unroll 8
      for (int key = first + threadIdx.x % 32; key < end; key += 32)
        if (is_seen(in, place(0), key)) lowest = min(lowest, key), highest = key, ++count;
      first = __reduce_min_sync(ALL_LANES, lowest), end = __reduce_max_sync(ALL_LANES, highest) + 1;
      if (first >= end) first = end = 0;
      has_holes = __reduce_add_sync(ALL_LANES, count) != end - first;
    }
  }
};
