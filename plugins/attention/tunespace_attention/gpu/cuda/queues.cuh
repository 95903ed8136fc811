// Shared memory of the Hopper kernel: four queues, of tiles, queries, keys and values. Addresses are 32-bit offsets.

constexpr int PANEL_COLUMNS = 64, LINE_BYTES = 128;  // a matrix is stored in panels, with one line for each row
constexpr int DEPTH_PANELS = ceil_div(DEPTH, PANEL_COLUMNS), VALUE_PANELS = ceil_div(COLUMNS, PANEL_COLUMNS);
constexpr int Q_PANEL_BYTES = TILE_ROWS * LINE_BYTES, KEY_PANEL_BYTES = TILE_KEYS * LINE_BYTES;
constexpr int CONSUMER_WARPS = 4 * CONSUMERS, LOADING_WARPS = 3, TILE_SLOTS = 4;

// One warp's view of a ring of slots. Each slot has a barrier that says that it is full, and one that it is free.
template <int SLOTS, int SLOT_BYTES> struct Queue {
  static constexpr int BYTES = SLOTS * SLOT_BYTES, BARRIER_BYTES = SLOTS * 16;

  unsigned memory, barriers;
  unsigned slot = 0, lap = 0;

  DEVICE void create(int readers) const {
    for (int i = 0; i < 2 * SLOTS; ++i) barrier_init(barriers + 8 * i, i % 2 ? readers : 1);
  }

  DEVICE unsigned address() const { return memory + slot * SLOT_BYTES; }
  DEVICE unsigned full_barrier() const { return barriers + 16 * slot; }

  // For the warp that writes: wait for room, fill it by stores or by TMA, and move on.
  DEVICE void await_room() const { await(full_barrier() + 8, lap ^ 1); }
  DEVICE void announce_stored() const { barrier_arrive(full_barrier()); }
  DEVICE void announce_copies() const { barrier_expect(full_barrier(), SLOT_BYTES); }

  // For each warp that reads: wait for the contents, and later give the slot back, which also moves on.
  DEVICE void await_contents() const { await(full_barrier(), lap); }
  DEVICE void release() {
    if (threadIdx.x % 32 == 0) barrier_arrive(full_barrier() + 8);
    advance();
  }

  DEVICE void advance() {
    if (++slot == SLOTS) slot = 0, lap ^= 1;
  }

  template <class Other> DEVICE Queue at_slot_of(const Other& other) const {
    return {memory, barriers, other.slot, other.lap};
  }

 private:
  // This is `barrier_wait` for a whole warp. Without `.uni`, ptxas would take the warp to be divided from here on, and
  // give up its uniform registers.
  static DEVICE void await(unsigned barrier, unsigned parity) {
    asm volatile(
        "{ .reg .pred is_over;\n"
        "WAIT: mbarrier.try_wait.parity.shared.b64 is_over, [%0], %1;\n"
        "@!is_over bra.uni WAIT; }" ::"r"(barrier), "r"(parity) : "memory");
  }
};

struct Queues {
  Queue<Q_STAGES, DEPTH_PANELS * Q_PANEL_BYTES> q;
  Queue<STAGES, DEPTH_PANELS * KEY_PANEL_BYTES> k;
  Queue<STAGES, VALUE_PANELS * KEY_PANEL_BYTES> v;
  Queue<TILE_SLOTS, sizeof(Tile)> tiles;
  unsigned ones;

  DEVICE explicit Queues(void* shared) {
    q.memory = (unsigned(__cvta_generic_to_shared(shared)) + 1023) & 0x3fc00;  // the swizzle's period is 1024 bytes
    k.memory = q.memory + q.BYTES, v.memory = k.memory + k.BYTES;
    ones = v.memory + v.BYTES, tiles.memory = ones + TOTALS_BY_PRODUCT * 16 * LINE_BYTES;
    q.barriers = tiles.memory + tiles.BYTES, k.barriers = q.barriers + q.BARRIER_BYTES;
    v.barriers = k.barriers + k.BARRIER_BYTES, tiles.barriers = v.barriers + v.BARRIER_BYTES;
  }

  DEVICE void create() const {
    q.create(CONSUMER_WARPS), k.create(CONSUMER_WARPS), v.create(CONSUMER_WARPS);
    tiles.create(CONSUMER_WARPS + LOADING_WARPS);
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }

  // One warpgroup writes the 16 lines.
  DEVICE void fill_ones() const {
    constexpr unsigned PAIR = IS_BFLOAT16 ? 0x3f803f80 : 0x3c003c00;
    asm volatile("st.shared.v4.b32 [%0], {%1, %1, %1, %1};" ::"r"(ones + threadIdx.x % 128 * 16), "r"(PAIR) : "memory");
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }

  DEVICE Tile& tile_slot() const { return *static_cast<Tile*>(__cvta_shared_to_generic(tiles.address())); }

  // A whole warp takes the block's next tile. After the last, one comes with a negative batch.
  DEVICE Tile next_tile() {
    tiles.await_contents();
    Tile tile = tile_slot();
    tile.batch = uniform(tile.batch), tile.first = HAS_FIRST ? uniform(tile.first) : 0;
    tile.end = HAS_FIRST || HAS_END ? uniform(tile.end) : key_count();
    if (HAS_KEY_MASK) tile.has_holes = uniform(tile.has_holes);
    __syncwarp();
    tiles.release();
    return tile;
  }
};
