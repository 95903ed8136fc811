// A block fills its own rows. Then, chunk by chunk, it lists the updates that go to them, and applies those in order.
// Each element is always updated by the same thread, so no update can overtake another.

constexpr int WARPS = THREADS / 32, SEGMENT = 32 * TURNS, OWNERS = THREADS / WIDTH;

// A warp lists those of its segment's updates that go to the block. An entry holds the row and the place in the segment.
DEVICE int list_updates(int* list, const Problem& problem, int outer, int first_step, int first_row, int rows) {
  const int lane = threadIdx.x % 32;
  int destinations[TURNS], count = 0;
#pragma unroll
  for (int turn = 0; turn < TURNS; ++turn)
    destinations[turn] = problem.destination(outer, min(first_step + 32 * turn + lane, UPDATES - 1), 0) - first_row;
#pragma unroll
  for (int turn = 0; turn < TURNS; ++turn) {
    const int place = 32 * turn + lane, row = destinations[turn];
    const bool is_own = first_step + place < UPDATES && row >= 0 && row < rows;
    const unsigned votes = __ballot_sync(0xFFFFFFFF, is_own);
    if (is_own) list[count + __popc(votes & ((1u << lane) - 1))] = row * SEGMENT + place;
    count += __popc(votes);
  }
  return count;
}

DEVICE void update_row(Element* row, const Problem& problem, int outer, int step) {
  for (int first = threadIdx.x % WIDTH; first < INNER; first += AT_ONCE * WIDTH) {
    Element values[AT_ONCE];  // all are loaded before any is stored, so that the loads overlap
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i)
      if (const int inner = first + i * WIDTH; inner < INNER)
        values[i] = problem.updated(outer, step, inner, problem.load_updated(outer, step, inner), row[inner]);
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i)
      if (const int inner = first + i * WIDTH; inner < INNER) row[inner] = values[i];
  }
}

DEVICE void fill_rows(Element* own, const Problem& problem, int outer, int first_row, int rows) {
  for (int first = threadIdx.x; first < rows * INNER; first += TURNS * THREADS) {
    Element values[TURNS];
#pragma unroll
    for (int i = 0; i < TURNS; ++i)
      if (const int at = first + i * THREADS; at < rows * INNER) {
        const int row = first_row + at / INNER, inner = at % INNER;
        values[i] = problem.start(outer, row, inner, problem.load_start(outer, row, inner));
      }
#pragma unroll
    for (int i = 0; i < TURNS; ++i)
      if (const int at = first + i * THREADS; at < rows * INNER) own[at] = values[i];
  }
}

DEVICE void scatter_rows(int* lists, const Problem& problem) {
  const int outer = blockIdx.x / PARTS, first_row = blockIdx.x % PARTS * ROWS, rows = min(ROWS, LENGTH - first_row);
  if (rows <= 0) return;
  Element* const own = problem.result() + (outer * LENGTH + first_row) * INNER;
  int* const counts = lists + WARPS * SEGMENT;
  fill_rows(own, problem, outer, first_row, rows);
  for (int chunk = 0; chunk < UPDATES; chunk += WARPS * SEGMENT) {
    const int warp = threadIdx.x / 32;
    const int count = list_updates(lists + warp * SEGMENT, problem, outer, chunk + warp * SEGMENT, first_row, rows);
    if (threadIdx.x % 32 == 0) counts[warp] = count;
    __syncthreads();
    for (int segment = 0; segment < WARPS; ++segment)
      for (int n = 0; n < counts[segment]; ++n) {
        const int entry = lists[segment * SEGMENT + n], row = entry / SEGMENT;
        if (row % OWNERS == threadIdx.x / WIDTH)
          update_row(own + row * INNER, problem, outer, chunk + segment * SEGMENT + entry % SEGMENT);
      }
    __syncthreads();
  }
}
