// How the kernels on `mma.sync` end. A part is a warp's sums for 16 columns and 8 rows, of which each lane has four.
constexpr int PARTS = TILE_COLUMNS / 16 * ROW_TILES, PART_BYTES = sizeof(float4[32]);

// A warp leaves its sums in shared memory.
template <int COUNT> DEVICE void leave_sums(float4* parts, const float (&sums)[COUNT][ROW_TILES][4], bool are_shrunk) {
  const float factor = are_shrunk ? SHRINKING : 1;
#pragma unroll
  for (int part = 0; part < COUNT * ROW_TILES; ++part) {
    const float (&own)[4] = sums[part / ROW_TILES][part % ROW_TILES];
    parts[32 * part + threadIdx.x % 32] = {own[0] * factor, own[1] * factor, own[2] * factor, own[3] * factor};
  }
}

// What other blocks send follows the barrier that counts it.
DEVICE unsigned totals_barrier(char* shared) { return shared_address(shared) + RECEIVED_AT; }

// Call this at the kernel's start.
DEVICE void prepare_totals(char* shared) {
  if (SPLITS > 1) prepare_for_parts(totals_barrier(shared)), cluster_arrive();
}

// Add up the COUNT sets of all the parts that lie `set_bytes` apart, and then the blocks', always in the same order.
template <int COUNT, class Place>
DEVICE void store_totals(char* shared, int set_bytes, const Tensors& tensors, const Place& place, int rows) {
  constexpr int warps = THREADS / 32;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const auto received = [&](int part) {
    return reinterpret_cast<float4*>(shared + RECEIVED_AT + 16) + part / SPLITS * SPLITS * 32 + lane;
  };
  const auto store = [&](int part, float4 sum) {
    const float totals[4] = {sum.x, sum.y, sum.z, sum.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = part % ROW_TILES * 8 + lane % 4 * 2 + i % 2;
      const int column = place.first_column + part / ROW_TILES * 16 + lane / 4 + i / 2 * 8;
      if (i % 2 < TILE_ROWS && row < min(TILE_ROWS, rows - place.first_row) && column < place.end_column)
        *result_at(tensors, place.first_row + row, column) = finished(tensors, place.first_row + row, column, totals[i]);
    }
  };
  __syncthreads();
  if (SPLITS > 1) cluster_wait();
#pragma unroll
  for (int first = 0; first < PARTS; first += warps)
    if (const int part = first + warp; part < PARTS) {
      const float4 sum = sum_of<COUNT>(reinterpret_cast<float4*>(shared) + 32 * part + lane, set_bytes / sizeof(float4));
      SPLITS > 1 ? send(sum, received(part) + 32 * place.rank, totals_barrier(shared), part % SPLITS) : store(part, sum);
    }
  if (SPLITS == 1) return;
  await_parts(totals_barrier(shared), PARTS, PART_BYTES);
  for (int part = warp * SPLITS + place.rank; part < PARTS; part += warps * SPLITS)
    store(part, sum_of<SPLITS>(received(part), 32));
}
