// TIR's operations that C++ lacks, and loads for the epilogue.

template <class T> DEVICE T floor_div(T a, T b) { return a / b - (a % b != 0 && (a < 0) != (b < 0)); }
template <class T> DEVICE T floor_mod(T a, T b) { return a - floor_div(a, b) * b; }
template <class T> DEVICE T lesser(T a, T b) { return min(a, b); }
template <class T> DEVICE T greater(T a, T b) { return max(a, b); }

// The reciprocal is exact to one unit in the last place, without the slow path that a division carries.
DEVICE float sigmoid(float x) {
  float reciprocal;
  asm("rcp.approx.f32 %0, %1;" : "=f"(reciprocal) : "f"(1.0f + expf(-x)));
  return reciprocal;
}
DEVICE double sigmoid(double x) { return 1.0 / (1.0 + exp(-x)); }

// Two neighbouring elements of a row.
template <class T> struct alignas(2 * sizeof(T)) Pair {
  T at[2];
};

template <int BYTES> struct Bits;
template <> struct Bits<1> { using type = unsigned char; };
template <> struct Bits<2> { using type = unsigned short; };
template <> struct Bits<4> { using type = unsigned; };
template <> struct Bits<8> { using type = unsigned long long; };
template <> struct Bits<16> { using type = uint4; };

template <class To, class From> DEVICE To same_bits(const From& from) {
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// One read-only load, of any type.
template <class T> DEVICE T fetch(const void* address) {
  return same_bits<T>(__ldg(static_cast<const typename Bits<sizeof(T)>::type*>(address)));
}

// Rounds two values to the output's type: for 16-bit floats, in one instruction.
DEVICE Pair<Out> narrow(Value first, Value second) {
#ifdef __CUDA_FP16_H__
  if constexpr (std::is_same_v<Out, __half>) return same_bits<Pair<Out>>(__floats2half2_rn(first, second));
#endif
#ifdef __CUDA_BF16_H__
  if constexpr (std::is_same_v<Out, __nv_bfloat16>) return same_bits<Pair<Out>>(__floats2bfloat162_rn(first, second));
#endif
  return Pair<Out>{Out(first), Out(second)};
}
