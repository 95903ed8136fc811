// A block writes one update's row, in each of a run of matrices, unless a later update goes to the same row.

DEVICE void overwrite_rows(const Problem& problem, int updates) {
  const int step = blockIdx.x / RUNS, first_matrix = blockIdx.x % RUNS * MATRICES;
  const int row = problem.destination(first_matrix, step, 0);
  bool is_hidden = false;
  for (int later = step + 1 + threadIdx.x; later < updates; later += THREADS)
    is_hidden |= problem.destination(first_matrix, later, 0) == row;
  if (updates > 1 && __syncthreads_or(is_hidden)) return;
  const int count = min(MATRICES, OUTER - first_matrix) * INNER;
  for (int first = threadIdx.x; first < count; first += AT_ONCE * THREADS) {
    Element values[AT_ONCE];  // all are loaded before any is stored, so that the loads overlap
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
      const int at = min(first + i * THREADS, count - 1), outer = first_matrix + at / INNER, inner = at % INNER;
      values[i] = problem.updated(outer, step, inner, problem.load_updated(outer, step, inner), Element());
    }
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i)
      if (const int at = first + i * THREADS; at < count)
        problem.result()[((first_matrix + at / INNER) * LENGTH + row) * INNER + at % INNER] = values[i];
  }
}
