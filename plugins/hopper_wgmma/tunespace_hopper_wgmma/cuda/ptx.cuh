// Hopper's clusters, named barriers and fences, which CUDA C++ has no names for. Shared addresses are 32-bit offsets.

// The same offset, in the shared memory of another block of the cluster.
DEVICE unsigned in_block(unsigned address, unsigned rank) {
  unsigned remote;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(address), "r"(rank));
  return remote;
}

DEVICE void barrier_arrive_in(unsigned barrier, unsigned rank) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_block(barrier, rank)) : "memory");
}

// Every thread of the cluster takes part, and sees what the others wrote before.
DEVICE void cluster_sync() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// The same, with no promise about memory, and so without waiting for stores to land.
DEVICE void cluster_meet() { asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory"); }

// Named barriers, between two warpgroups: one waits for the other's signal.
DEVICE void await_signal(int name) { asm volatile("bar.sync %0, 256;" ::"r"(name) : "memory"); }
DEVICE void send_signal(int name) { asm volatile("bar.arrive %0, 256;" ::"r"(name) : "memory"); }

// Registers move from the producer, which needs few, to the consumers.
template <int COUNT> DEVICE void shrink_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> DEVICE void grow_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// Makes this thread's stores to shared memory visible to TMA.
DEVICE void fence_for_tma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
