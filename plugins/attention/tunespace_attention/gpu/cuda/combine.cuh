// The combining kernel. A warp finishes 16 columns of one row: four lanes across them, and eight across the splits.

constexpr int PIECES = ceil_div(COLUMNS, 16), SPLIT_LANES = 8, OWN_SPLITS = ceil_div(SPLITS, SPLIT_LANES);

DEVICE void run(void* workspace, void* out, Inputs in) {
  admit_later_kernels();
  in.await_contents();
  const int warp = blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32, lane = threadIdx.x % 32;
  if (warp >= batch_count() * GROUP * position_count() * PIECES) return;
  const int batch = warp / PIECES / (GROUP * position_count()), row = warp / PIECES % (GROUP * position_count());
  const int column = warp % PIECES * 16 + lane % 4 * 4;

  float4 parts[OWN_SPLITS];
  float2 peaks_and_totals[OWN_SPLITS];
  float peak = LOWEST;
#pragma unroll
  for (int i = 0; i < OWN_SPLITS; ++i) {
    const int split = i * SPLIT_LANES + lane / 4;
    parts[i] = {}, peaks_and_totals[i] = {LOWEST, 0};
    if (split < SPLITS) {
      const float* partial = partial_of(workspace, batch, row, split);
      parts[i] = __ldcg(reinterpret_cast<const float4*>(partial + min(column, COLUMNS - 4)));
      peaks_and_totals[i] = __ldcg(reinterpret_cast<const float2*>(partial + COLUMNS));
    }
    peak = fmaxf(peak, peaks_and_totals[i].x);
  }
  for (int distance = 4; distance < 32; distance *= 2) peak = fmaxf(peak, __shfl_xor_sync(ALL_LANES, peak, distance));

  float sums[5] = {};  // the last is the total
#pragma unroll
  for (int i = 0; i < OWN_SPLITS; ++i) {
    const float terms[5] = {parts[i].x, parts[i].y, parts[i].z, parts[i].w, peaks_and_totals[i].y};
    for (int j = 0; j < 5; ++j) sums[j] += terms[j] * rescaling(peaks_and_totals[i].x, peak);
  }
  for (int distance = 4; distance < 32; distance *= 2)
    for (float& sum : sums) sum += __shfl_xor_sync(ALL_LANES, sum, distance);

  if (lane >= 4 || column >= COLUMNS) return;
  const Place at = {batch, row % GROUP, row / GROUP};
#pragma unroll
  for (int j = 0; j < 4; ++j)
    static_cast<Out*>(out)[out_offset(at) + (column + j) * OUT_STRIDE] =
        Out(result(in, at, column + j, sums[j] * share_of(sums[4]), sums[4]));
}
