// Moving up to 16 bytes at once. A vector stays in 32-bit words until an element is needed.

template <class To, class From> DEVICE To with_bits_of(From from) {
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

template <int BYTES> struct Unit;
template <> struct Unit<1> { using Type = uint8_t; };
template <> struct Unit<2> { using Type = uint16_t; };
template <> struct Unit<4> { using Type = uint32_t; };
template <> struct Unit<8> { using Type = uint2; };
template <> struct Unit<16> { using Type = uint4; };

struct Vector { uint32_t words[4]; };

template <class T> DEVICE void put(Vector& vector, int position, T value) {
  if constexpr (sizeof(T) > 4) {
    memcpy(vector.words + position * sizeof(T) / 4, &value, sizeof(T));
  } else {
    const uint32_t bits = with_bits_of<typename Unit<sizeof(T)>::Type>(value);
    vector.words[position * sizeof(T) / 4] |= bits << position * sizeof(T) % 4 * 8;
  }
}

template <class T, int POSITION> DEVICE T element(const Vector& vector) {
  constexpr int WORD = POSITION * sizeof(T) / 4, SHIFT = POSITION * sizeof(T) % 4 * 8;
  if constexpr (sizeof(T) == 8) return with_bits_of<T>(uint2{vector.words[WORD], vector.words[WORD + 1]});
  else if constexpr (sizeof(T) == 2) return with_bits_of<T>(half_of<SHIFT != 0>(vector.words[WORD]));
  else return with_bits_of<T>(typename Unit<sizeof(T)>::Type(vector.words[WORD] >> SHIFT));
}

DEVICE Vector either_vector(bool condition, Vector chosen, const Vector& otherwise) {
#pragma unroll
  for (int i = 0; i < 4; ++i) chosen.words[i] = either(condition, chosen.words[i], otherwise.words[i]);
  return chosen;
}

// Loads LENGTH elements from an aligned place. Unless `size` is 0, the tensor's elements may end within them.
template <int LENGTH, class T> DEVICE Vector load_vector(const T* tensor, unsigned size, int start, bool is_wanted) {
  const int rest = size % LENGTH;
  using Whole = typename Unit<LENGTH * sizeof(T)>::Type;
  Whole whole = {};
  const bool is_last = rest && start == int(size) - rest;
  if (is_wanted && !is_last) whole = *reinterpret_cast<const Whole*>(tensor + start);
  Vector vector = {};
  put(vector, 0, whole);
  if (is_wanted && is_last) {
#pragma unroll
    for (int i = 0; i < LENGTH - 1; ++i)
      if (i < rest) put(vector, i, tensor[size - rest + i]);
  }
  return vector;
}

// Loads 16 bytes from any place, as two aligned vectors shifted together. It reads nothing outside the tensor.
template <class T> DEVICE Vector load_shifted(const T* tensor, unsigned size, int start, bool is_wanted) {
  constexpr int LENGTH = 16 / sizeof(T);
  const int first = start & -LENGTH, bytes = (start - first) * sizeof(T);
  const Vector low = load_vector<LENGTH>(tensor, size, first, is_wanted && unsigned(first) < size);
  const Vector high = load_vector<LENGTH>(tensor, size, first + LENGTH, is_wanted && unsigned(first + LENGTH) < size);
  uint32_t words[8];
  Vector vector;
#pragma unroll
  for (int i = 0; i < 4; ++i) words[i] = low.words[i], words[i + 4] = high.words[i];
#pragma unroll
  for (int i = 0; i < 6; ++i) words[i] = either(bytes & 8, words[i + 2], words[i]);
#pragma unroll
  for (int i = 0; i < 5; ++i) words[i] = either(bytes & 4, words[i + 1], words[i]);
#pragma unroll
  for (int i = 0; i < 4; ++i) vector.words[i] = __funnelshift_r(words[i], words[i + 1], bytes * 8);
  return vector;
}

// Two floats rounded to a 16-bit type, as one word. The kernel's source defines it for the types that it has.
template <class T> DEVICE uint32_t rounded_pair(float low, float high);
template <class T> DEVICE T rounded(float x) { return with_bits_of<T>(uint16_t(rounded_pair<T>(x, 0.0f))); }

// Stores elements to an aligned place. Floats that go to a tensor of 16-bit floats are rounded on the way.
template <class T, class First, class... Others> DEVICE void store_vector(T* place, First first, Others... others) {
  constexpr int LENGTH = 1 + sizeof...(Others);
  using Whole = typename Unit<LENGTH * sizeof(T)>::Type;
  const First values[LENGTH + 1] = {first, others...};
  Vector vector = {};
#pragma unroll
  for (int i = 0; i < LENGTH; ++i) {
    if constexpr (sizeof(First) == sizeof(T)) put(vector, i, values[i]);
    else if (i % 2 == 0) vector.words[i / 2] = rounded_pair<T>(values[i], values[i + 1]);
  }
  *reinterpret_cast<Whole*>(place) = with_bits_of<Whole>(vector);
}
