// The second launch of a sum that is split across the card. A warp adds up the shares of one piece, always in the
// same order, and takes the totals through the epilogue.

DEVICE void run(void* workspace, void* destination, Inputs inputs) {
  const int piece = (blockIdx.x * blockDim.x + threadIdx.x) / 32, down = piece / pieces_across();
  admit_later_kernels();
  await_earlier_kernels();
  if (piece >= piece_count()) return;
  inputs.become_readable();
  Epilogue epilogue(inputs, {down / pieces_down(), down % pieces_down() * 16, piece % pieces_across() * 8});
  Sum totals[1][4] = {};
#pragma unroll 24
  for (int share = 0; share < SHARES; ++share) {
    const Four four = *partial_sums(workspace, share, piece);
#pragma unroll
    for (int i = 0; i < 4; ++i) totals[0][i] += four.at[i];
  }
  Output output(destination);
  epilogue.write(totals, output);
}
