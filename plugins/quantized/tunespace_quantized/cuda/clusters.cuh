// The blocks of a cluster share one sum's depth. The tile's sums are cut into *parts*, which the blocks finish in turn.
// Each block sends its own sums of a part into the shared memory of the one that finishes it.
DEVICE unsigned shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Set up the barrier that counts what this block is sent. The blocks have to meet between this and any sending.
DEVICE void prepare_for_parts(unsigned barrier) {
#if __CUDA_ARCH__ >= 900
  if (threadIdx.x == 0) barrier_init(barrier, 1), publish_barriers();
#endif
}

// A meeting has these two halves. Every thread of the cluster that has not ended takes part. It waits for no stores.
DEVICE void cluster_arrive() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
#endif
}

DEVICE void cluster_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.wait;" ::: "memory");
#endif
}

// `to` and `barrier` say where those lie in this block. The values go to the same place in the block of this rank.
DEVICE void send(float4 values, const float4* to, unsigned barrier, int rank) {
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "{ .reg .b32 to, barrier; mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 barrier, %1, %2;\n"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [to], {%3, %4, %5, %6}, [barrier]; }"
      ::"r"(shared_address(to)), "r"(barrier), "r"(rank), "f"(values.x), "f"(values.y), "f"(values.z), "f"(values.w)
      : "memory");
#endif
}

// Wait until all the blocks have sent this one its share of the tile's `parts`.
DEVICE void await_parts(unsigned barrier, int parts, int part_bytes) {
#if __CUDA_ARCH__ >= 900
  const int own_parts = (parts - int(blockIdx.x % SPLITS) + SPLITS - 1) / SPLITS;
  if (threadIdx.x == 0) barrier_expect(barrier, own_parts * SPLITS * part_bytes);
  asm volatile(
      "{ .reg .pred done;\n"
      "AGAIN: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, [%0], 0;\n"
      "@!done bra AGAIN; }" ::"r"(barrier) : "memory");
#endif
}

template <int COUNT> DEVICE float4 sum_of(const float4* first, int stride) {
  float4 sum = *first;
#pragma unroll
  for (int i = 1; i < COUNT; ++i) {
    const float4 next = first[i * stride];
    sum = {sum.x + next.x, sum.y + next.y, sum.z + next.z, sum.w + next.w};
  }
  return sum;
}
