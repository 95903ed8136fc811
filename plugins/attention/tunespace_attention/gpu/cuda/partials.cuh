// Where the keys are split among blocks, each leaves its sums for the combining kernel, with their peak and total.

constexpr int PARTIAL_FLOATS = COLUMNS + 4;

// `row` counts the rows of a batch as its tiles do.
DEVICE float* partial_of(void* workspace, int batch, int row, int split) {
  const size_t number = (batch * GROUP * position_count() + row) * SPLITS + split;
  return static_cast<float*>(workspace) + number * PARTIAL_FLOATS;
}
