// Copies of 16 bytes into shared memory that a thread does not wait for. Before sm_80 they are ordinary ones.
template <bool IS_READ_ONCE> DEVICE void copy_piece(unsigned to, const void* from) {
#if __CUDA_ARCH__ >= 800
  if constexpr (IS_READ_ONCE) {
    unsigned long long policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2;"
                 ::"r"(to), "l"(from), "l"(policy) : "memory");
  } else {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
  }
#else
  *static_cast<uint4*>(__cvta_shared_to_generic(to)) = *static_cast<const uint4*>(from);
#endif
}

// An address for copies that are read once. The ptxas of CUDA 13.0 writes an illegal instruction for such a copy if it
// keeps part of the address in a uniform register. It cannot take apart what comes out of a shuffle.
DEVICE unsigned opaque_address(const void* pointer) { return __shfl_sync(~0u, shared_address(pointer), threadIdx.x % 32); }

DEVICE uint4 piece_at(unsigned address) { return *static_cast<const uint4*>(__cvta_shared_to_generic(address)); }

DEVICE void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

template <int PENDING> DEVICE void await_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
}

// A lane's pairs of 8 rows of 32 activations. It gives the address of 8 of them: run `lane / 8` of row `lane % 8`.
DEVICE Vector<Pair, 4> dealt_pairs(unsigned address) {
  Vector<Pair, 4> pairs;
  unsigned* bits = reinterpret_cast<unsigned*>(&pairs);
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(bits[0]), "=r"(bits[1]), "=r"(bits[2]), "=r"(bits[3]) : "r"(address) : "memory");
  return pairs;
}
