// Five small kernels list each row's updates in their order, and a sixth applies the lists.
// Atomic additions decide only where an entry waits to be sorted, so they cannot change the result.
// A row has one list, whose entries move all its elements, or else a list for each of its COLUMNS.

constexpr int LISTS = OUTER * LENGTH * COLUMNS, ENTRIES = OUTER * UPDATES * COLUMNS;

struct Lists {
  int counts[LISTS], begins[LISTS], taken;
  int arrivals[ENTRIES];  // for each update, how many of its row were counted before it
  int unsorted[ENTRIES], sorted[ENTRIES];
};
static_assert(sizeof(Lists) == SCRATCH_WORDS * sizeof(int));

DEVICE int thread_number() { return blockIdx.x * THREADS + threadIdx.x; }

DEVICE int list_of(const Problem& problem, int entry) {
  const int outer = entry / (UPDATES * COLUMNS), column = entry % COLUMNS;
  return (outer * LENGTH + problem.destination(outer, entry / COLUMNS % UPDATES, column)) * COLUMNS + column;
}

DEVICE void clear_counts(Lists& lists, const Problem&) {
  if (thread_number() < LISTS) lists.counts[thread_number()] = 0;
  if (thread_number() == 0) lists.taken = 0;
}

DEVICE void count_updates(Lists& lists, const Problem& problem) {
  if (const int entry = thread_number(); entry < ENTRIES)
    lists.arrivals[entry] = atomicAdd(&lists.counts[list_of(problem, entry)], 1);
}

// The lists may lie in any order, so each warp takes the room for its own with one atomic addition.
DEVICE void place_lists(Lists& lists, const Problem&) {
  const int list = thread_number(), lane = threadIdx.x % 32, count = list < LISTS ? lists.counts[list] : 0;
  int so_far = count;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2)
    if (const int before = __shfl_up_sync(0xFFFFFFFF, so_far, distance); lane >= distance) so_far += before;
  const int first = __shfl_sync(0xFFFFFFFF, lane == 31 ? atomicAdd(&lists.taken, so_far) : 0, 31);
  if (list < LISTS) lists.begins[list] = first + so_far - count;
}

DEVICE void fill_lists(Lists& lists, const Problem& problem) {
  if (const int entry = thread_number(); entry < ENTRIES)
    lists.unsorted[lists.begins[list_of(problem, entry)] + lists.arrivals[entry]] = entry;
}

// An entry's place in its list is the number of smaller entries there. Neighbouring threads read the same list.
DEVICE void sort_lists(Lists& lists, const Problem& problem) {
  if (thread_number() >= ENTRIES) return;
  const int entry = lists.unsorted[thread_number()], list = list_of(problem, entry);
  const int begin = lists.begins[list], end = begin + lists.counts[list];
  int place = begin;
#pragma unroll 8
  for (int other = begin; other < end; ++other) place += lists.unsorted[other] < entry;
  lists.sorted[place] = entry / COLUMNS % UPDATES;
}

// WIDTH threads share a stretch of a row, which stays in their registers until all its updates are in.
// Each has AT_ONCE neighbouring elements, so that the compiler can move them as one vector.
DEVICE void apply_lists(Lists& lists, const Problem& problem) {
  const int stretch = blockIdx.x * (THREADS / WIDTH) + threadIdx.x / WIDTH, list = stretch / STRETCHES;
  const int first = (stretch % STRETCHES * WIDTH + threadIdx.x % WIDTH) * AT_ONCE;
  if (list >= LISTS || first >= MOVED) return;
  const int outer = list / (LENGTH * COLUMNS), row = list / COLUMNS % LENGTH;
  const int begin = lists.begins[list], end = begin + lists.counts[list];
  const auto column = [&](int i) { return list % COLUMNS + (MOVED % AT_ONCE ? min(first + i, MOVED - 1) : first + i); };
  Element values[AT_ONCE];
  Problem::StartLoads starts[AT_ONCE];
#pragma unroll
  for (int i = 0; i < AT_ONCE; ++i) starts[i] = problem.load_start(outer, row, column(i));
#pragma unroll
  for (int i = 0; i < AT_ONCE; ++i) values[i] = problem.start(outer, row, column(i), starts[i]);
#pragma unroll 4
  for (int place = begin; place < end; ++place) {
    const int step = lists.sorted[place];
    Problem::UpdatedLoads updates[AT_ONCE];
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) updates[i] = problem.load_updated(outer, step, column(i));
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) values[i] = problem.updated(outer, step, column(i), updates[i], values[i]);
  }
#pragma unroll
  for (int i = 0; i < AT_ONCE; ++i)
    if (MOVED % AT_ONCE == 0 || first + i < MOVED) problem.result()[list * MOVED + first + i] = values[i];
}
