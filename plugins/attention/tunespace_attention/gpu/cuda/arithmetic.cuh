// Arithmetic that every kernel needs, and that depends on nothing in the function.

constexpr unsigned ALL_LANES = 0xffffffff;
constexpr double LOG2_E = 1.4426950408889634;
constexpr float LOWEST = -3.402823466e38f;

__host__ __device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

__device__ __forceinline__ float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Converting two numbers at once is four times as quick as converting one, so single numbers go that way too.
__device__ __forceinline__ unsigned bfloat16_pair(float low, float high) {
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}

__device__ __forceinline__ unsigned float16_pair(float low, float high) {
  unsigned pair;
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}

__device__ __forceinline__ float rounded_to_bfloat16(float x) { return __uint_as_float(bfloat16_pair(0, x)); }

__device__ __forceinline__ float rounded_to_float16(float x) {
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %1; cvt.f32.f16 %0, low; }" : "=f"(x) : "r"(float16_pair(x, 0)));
  return x;
}

template <class T> __device__ __forceinline__ const T* in_global(const T* tensor) {
  __builtin_assume(__isGlobal(tensor));
  return tensor;
}

template <int BYTES> __device__ auto word_of() {
  if constexpr (BYTES == 2) return uint16_t();
  else if constexpr (BYTES == 4) return uint32_t();
  else if constexpr (BYTES == 8) return uint2();
  else return uint4();
}

// Element `step` of a row that starts at an even offset. Two neighbours share one load.
template <class T> __device__ __forceinline__ T from_pairs(const T* row, int step) {
  using Word = decltype(word_of<2 * sizeof(T)>());
  const Word word = __ldg(reinterpret_cast<const Word*>(row) + step / 2);
  T pair[2];
  memcpy(pair, &word, sizeof word);
  return pair[step % 2];
}

// Tells the compiler that all the lanes hold the same value, so that it can use the warp's uniform registers.
__device__ __forceinline__ int uniform(int value) { return __shfl_sync(ALL_LANES, value, 0); }
