// For 16-bit results whose rows are contiguous but start anywhere, as those of an odd length do. They pass through
// shared memory, so that a warp stores 32 neighbours at a time, and not a few from each of eight rows.

struct Output {
  Out* data;
  unsigned buffer;

  DEVICE Output(void* destination, unsigned buffer) : data(static_cast<Out*>(destination)), buffer(buffer) {}

  DEVICE void write(const Pair<Out> (&pairs)[CHUNK / 8][2], int batch, int row, int column) {
    const int lane = threadIdx.x % 32;
    __syncwarp();
    stage_results(pairs, buffer);
    __syncwarp();
    unsigned short results[16][CHUNK / 32];
#pragma unroll
    for (int down = 0; down < 16; ++down)
#pragma unroll
      for (int half = 0; half < CHUNK / 32; ++half)
        asm volatile("ld.shared.b16 %0, [%1];"
                     : "=h"(results[down][half]) : "r"(buffer + swizzled(down, 2 * (32 * half + lane))) : "memory");
#pragma unroll
    for (int down = 0; down < 16; ++down) {
      const int m = output_row(batch, row + down);
#pragma unroll
      for (int half = 0; half < CHUNK / 32; ++half) {
        const int n = column + 32 * half + lane;
        if (m >= 0 && n < column_count()) data[output_offset(batch, m, n)] = same_bits<Out>(results[down][half]);
      }
    }
  }

  DEVICE void close() {}
};
