// As much of CUDA as the streaming kernels use, for the host. Each thread is a fiber that runs until it has to wait.
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define __device__
#define __forceinline__ inline

struct alignas(8) uint2 { uint32_t x, y; };
struct alignas(16) uint4 { uint32_t x, y, z, w; };
struct { unsigned x; } threadIdx, blockIdx;

inline uint32_t __funnelshift_r(uint32_t low, uint32_t high, int bits) { return (uint64_t(high) << 32 | low) >> bits % 32; }
template <class T> T min(T a, T b) { return b < a || a != a ? b : a; }
template <class T> T max(T a, T b) { return b > a || a != a ? b : a; }
template <class T> T rsqrt(T x) { return 1 / sqrt(x); }

using __half = _Float16;
inline __half __hadd_rn(__half a, __half b) { return double(a) + double(b); }
inline __half __hsub_rn(__half a, __half b) { return double(a) - double(b); }
inline __half __hmul_rn(__half a, __half b) { return double(a) * double(b); }
struct __nv_bfloat16 {
  uint16_t bits;
  __nv_bfloat16() = default;
  __nv_bfloat16(float x) {
    uint32_t wide;
    memcpy(&wide, &x, 4);
    bits = x != x ? 0x7FFF : (wide + 0x7FFF + (wide >> 16 & 1)) >> 16;
  }
  operator float() const {
    const uint32_t wide = uint32_t(bits) << 16;
    float x;
    memcpy(&x, &wide, 4);
    return x;
  }
};
template <class T> struct Pair { T low, high; };
inline Pair<__half> __floats2half2_rn(float low, float high) { return {__half(low), __half(high)}; }
inline Pair<__nv_bfloat16> __floats2bfloat162_rn(float low, float high) { return {low, high}; }

// In the place of kit/cuda_instructions.cuh.
inline float unit_exp2(float x) { return exp2f(x); }
inline float unit_log2(float x) { return log2f(x); }
inline float unit_sqrt(float x) { return sqrtf(x); }
inline float unit_reciprocal(float x) { return 1 / x; }
inline float unit_divide(float a, float b) { return a / b; }
#define normal_exp2 unit_exp2
#define normal_log2 unit_log2
#define normal_reciprocal unit_reciprocal

namespace emulation {
constexpr int MOST_BLOCKS = 8, MOST_THREADS = 1024, STACK_BYTES = 1 << 17;
struct Barrier { int arrived, phase; };
struct Fiber { ucontext_t context; char* stack; bool is_done; int awaited_phase; } fibers[MOST_BLOCKS * MOST_THREADS];
Barrier cluster_barrier, block_barriers[MOST_BLOCKS], warp_barriers[MOST_BLOCKS * MOST_THREADS / 32];
uint64_t shuffled[MOST_BLOCKS * MOST_THREADS];
char* block_memory[MOST_BLOCKS];
ucontext_t scheduler;
int current, threads, cluster;
void (*body)(void*);

inline int arrive(Barrier& barrier, int count) {
  const int phase = barrier.phase;
  if (++barrier.arrived == count) barrier = {0, phase + 1};
  return phase;
}
inline void await(Barrier& barrier, int phase) {
  while (barrier.phase == phase) swapcontext(&fibers[current].context, &scheduler);
}
inline void meet(Barrier& barrier, int count) { await(barrier, arrive(barrier, count)); }

template <class T> T shuffle(T value, int lane) {
  memcpy(&shuffled[current], &value, sizeof(T));
  meet(warp_barriers[current / 32], 32);
  if (lane >= 0) memcpy(&value, &shuffled[current / 32 * 32 + lane], sizeof(T));
  meet(warp_barriers[current / 32], 32);
  return value;
}

inline void run_fiber() {
  body(block_memory[current / threads]);
  fibers[current].is_done = true;
}

inline void launch(void (*kernel)(void*), int blocks, int block_threads, int cluster_blocks, int shared_bytes, bool meets) {
  body = kernel, threads = block_threads, cluster = cluster_blocks;
  for (int first = blocks - cluster; first >= 0; first -= cluster) {  // backwards, since CUDA promises no order
    for (int i = 0; i < cluster; ++i) block_memory[i] = (char*)memset(malloc(shared_bytes), 0xFF, shared_bytes);
    if (!meets) {
      for (blockIdx.x = first, threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) body(nullptr);
    } else {
      for (int i = 0; i < cluster * threads; ++i) {
        Fiber& fiber = fibers[i];
        if (!fiber.stack) fiber.stack = (char*)malloc(STACK_BYTES);
        getcontext(&fiber.context);
        fiber.context.uc_stack = {fiber.stack, 0, STACK_BYTES}, fiber.context.uc_link = &scheduler, fiber.is_done = false;
        makecontext(&fiber.context, run_fiber, 0);
        fiber.context.uc_stack = {};  // or the sanitizer clears its record of the whole stack at every switch
      }
      for (int left = cluster * threads; left;)
        for (current = 0; current < cluster * threads; ++current) {
          if (fibers[current].is_done) continue;
          blockIdx.x = first + current / threads, threadIdx.x = current % threads;
          swapcontext(&scheduler, &fibers[current].context);
          left -= fibers[current].is_done;
        }
    }
    for (int i = 0; i < cluster; ++i) free(block_memory[i]);
  }
}

inline void* allocate(size_t bytes) { return memset(malloc(bytes), 0xFF, bytes); }
inline void* read_input(size_t bytes) {
  void* data = allocate(bytes);
  if (fread(data, 1, bytes, stdin) != bytes) abort();
  return data;
}
}  // namespace emulation

inline void __syncthreads() { using namespace emulation; meet(block_barriers[current / threads], threads); }
template <class T> T __shfl_sync(unsigned, T value, int lane) { return emulation::shuffle(value, lane); }
template <class T> T __shfl_xor_sync(unsigned, T value, int mask) { return emulation::shuffle(value, threadIdx.x % 32 ^ mask); }
template <class T> T __shfl_up_sync(unsigned, T value, int by) { return emulation::shuffle(value, int(threadIdx.x % 32) - by); }
inline int atomicAdd(int* address, int more) { return (*address += more) - more; }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline unsigned __ballot_sync(unsigned all, bool vote) {
  unsigned votes = unsigned(vote) << threadIdx.x % 32;
  for (int distance = 1; distance < 32; distance *= 2) votes |= __shfl_xor_sync(all, votes, distance);
  return votes;
}

// In the place of kit/cuda_waiting.cuh and kit/streaming/writing/cuda/instructions.cuh.
template <class T> T* tensor_at(void* address) { return static_cast<T*>(address); }
inline void await_earlier_kernels() {}
inline void admit_later_kernels() {}
template <class T> T* after_the_wait(T* address) { return address; }
inline void arrive_at_cluster() { using namespace emulation; fibers[current].awaited_phase = arrive(cluster_barrier, cluster * threads); }
inline void await_cluster() { using namespace emulation; await(cluster_barrier, fibers[current].awaited_phase); }
inline void announce_start_to_cluster() { arrive_at_cluster(); }
template <class T> T* in_block(T* address, int rank) {
  using namespace emulation;
  return (T*)(block_memory[rank] + ((char*)address - block_memory[current / threads]));
}
template <bool IS_HIGH> uint16_t half_of(uint32_t word) { return word >> 16 * IS_HIGH; }
inline float max_or_nan(float a, float b) { return b > a || b != b ? b : a; }
