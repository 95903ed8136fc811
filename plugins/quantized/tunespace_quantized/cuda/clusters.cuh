// The blocks of a cluster share one sum's depth, and add up their parts through each other's shared memory.
DEVICE unsigned shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Every thread of the cluster that has not ended takes part, and sees what the others wrote before.
DEVICE void cluster_sync() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
#endif
}

// The same with no promise about memory, and so without waiting for stores. No block may end while another reads it.
DEVICE void cluster_meet() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
#endif
}

// The float that lies where `own` does, in the block of this rank.
DEVICE float from_block(const float* own, int rank) {
  float value = 0;
  if (SPLITS == 1) return *own;
#if __CUDA_ARCH__ >= 900
  asm volatile("{ .reg .b32 there; mapa.shared::cluster.u32 there, %1, %2; ld.shared::cluster.f32 %0, [there]; }"
               : "=f"(value) : "r"(shared_address(own)), "r"(rank));
#endif
  return value;
}
