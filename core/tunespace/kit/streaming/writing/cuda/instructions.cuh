// The few things that need PTX of their own.

// The compiler would be free to move a read-only load above `await_earlier_kernels`, unless the address comes later.
template <class T> DEVICE T* after_the_wait(T* address) {
  asm volatile("" : "+l"(address)::"memory");
  __builtin_assume(__isGlobal(address));
  return address;
}

DEVICE void announce_start_to_cluster() { asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory"); }
DEVICE void arrive_at_cluster() { asm volatile("barrier.cluster.arrive.aligned;" ::: "memory"); }
DEVICE void await_cluster() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

// The same place in the shared memory of another block of the cluster.
template <class T> DEVICE T* in_block(T* address, int rank) {
  asm volatile("mapa.u64 %0, %1, %2;" : "=l"(address) : "l"(address), "r"(rank));
  return address;
}

// The low or the high 16 bits of a word. Spelled so, an instruction reads them in place, and needs no shift before it.
template <bool IS_HIGH> DEVICE uint16_t half_of(uint32_t word) {
  uint16_t low, high;
  asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(word));
  return IS_HIGH ? high : low;
}

DEVICE float max_or_nan(float a, float b) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(a) : "f"(a), "f"(b));
  return a;
#else
  return b > a || b != b ? b : a;
#endif
}
