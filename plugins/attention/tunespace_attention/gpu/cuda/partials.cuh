// Where the keys are split among blocks, each leaves its sums for the combining kernel, with their peak and total.

constexpr int PARTIAL_FLOATS = COLUMNS + 4;

// `row` counts the rows of a batch as its tiles do.
DEVICE float* partial_of(void* workspace, int batch, int row, int split) {
  return static_cast<float*>(workspace) + size_t((batch * GROUP * POSITIONS + row) * SPLITS + split) * PARTIAL_FLOATS;
}
