// Shared memory: a ring of stages, the output's staging buffers, and two barriers for each stage.
// The producer fills a stage once it is `empty`; consumers multiply it once it is `full`.

constexpr int STAGING_BYTES = 16 * CHUNK * sizeof(Out);  // one buffer: a warp's rows of one chunk

struct Shared {
  unsigned base;

  // The swizzle repeats every 1024 bytes, counted from address 0.
  DEVICE explicit Shared(void* pool) : base((unsigned(__cvta_generic_to_shared(pool)) + 1023) & ~1023u) {}
  DEVICE unsigned a(int stage) const { return base + stage * STAGE_BYTES; }
  DEVICE unsigned b(int stage) const { return a(stage) + A_BYTES; }
  DEVICE unsigned staging(int warp) const { return a(STAGES) + warp * STAGING_BUFFERS * STAGING_BYTES; }
  DEVICE unsigned full(int stage) const { return staging(4 * CONSUMERS) + 8 * stage; }
  DEVICE unsigned empty(int stage) const { return full(STAGES + stage); }

  DEVICE void init(int stage) const {
    barrier_init(full(stage), 1);
    barrier_init(empty(stage), (PINGPONG ? 1 : CONSUMERS) * SHARERS);
  }

  // Each consumer warpgroup tells every block that loads into this stage.
  DEVICE void release(int stage) const {
    const unsigned thread = threadIdx.x % 128;
    if constexpr (SHARERS == 1) {
      if (thread == 0) barrier_arrive(empty(stage));
    } else if (thread % 32 == 0 && thread / 32 < SHARERS) {
      barrier_arrive_in(empty(stage), thread / 32);
    }
  }
};

// A place in the ring. The parity flips on each lap.
struct Cursor {
  int stage = 0;
  unsigned parity = 0;

  DEVICE void advance() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }
  DEVICE void skip(unsigned steps) {
    parity ^= (stage + steps) / STAGES % 2;
    stage = (stage + steps) % STAGES;
  }
};
