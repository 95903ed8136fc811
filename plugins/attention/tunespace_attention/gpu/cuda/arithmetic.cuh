// Arithmetic that every kernel needs, and that depends on nothing in the function.

constexpr unsigned ALL_LANES = 0xffffffff;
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

// Within 2^-11 of the true value, relatively.
__device__ __forceinline__ float hardware_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// Within 2^-19, relatively: a minimax quotient of polynomials up to 7, from where tanh is as near to 1 as that.
__device__ __forceinline__ float rational_tanh(float x) {
#if __CUDA_ARCH__ >= 860
  asm("min.NaN.xorsign.abs.f32 %0, %0, 7.0;" : "+f"(x));
#else
  asm("min.NaN.f32 %0, %0, 7.0; max.NaN.f32 %0, %0, -7.0;" : "+f"(x));
#endif
  const float square = x * x;
  const float above = fmaf(fmaf(fmaf(4.02301015e-6f, square, 2.29966167e-3f), square, 0.123300924f), square, 1.0f);
  const float below = fmaf(fmaf(fmaf(1.44654591e-4f, square, 2.11838879e-2f), square, 0.456629018f), square, 1.0f);
  return x * above * reciprocal(below);
}

// Tells the compiler that all the lanes hold the same value, so that it can use the warp's uniform registers.
__device__ __forceinline__ int uniform(int value) { return __shfl_sync(ALL_LANES, value, 0); }

// Lets the next kernel of the stream start, and set itself up, while this one runs. It waits before it loads.
__device__ __forceinline__ void admit_later_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
