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

// Blocks may instead send their parts, which needs no barrier of the whole cluster at the end. At its start, each block
// says how many bytes it will get. It must not send before all have done so.
DEVICE void expect_from_cluster(unsigned barrier, int bytes) {
#if __CUDA_ARCH__ >= 900
  if (threadIdx.x == 0) barrier_init(barrier, 1), barrier_expect(barrier, bytes), publish_barriers();
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
#endif
}

DEVICE void await_cluster_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.wait;" ::: "memory");
#endif
}

// `to` and `barrier` say where those lie in this block.
DEVICE void send(float4 values, const float4* to, unsigned barrier, int rank) {
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "{ .reg .b32 to, barrier; mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 barrier, %1, %2;\n"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [to], {%3, %4, %5, %6}, [barrier]; }"
      ::"r"(shared_address(to)), "r"(barrier), "r"(rank), "f"(values.x), "f"(values.y), "f"(values.z), "f"(values.w)
      : "memory");
#endif
}

DEVICE void await_from_cluster(unsigned barrier) {
#if __CUDA_ARCH__ >= 900
  barrier_wait(barrier, 0);
#endif
}
