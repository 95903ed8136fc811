// From sm_90 on, a kernel may start while the one before it ends. It has to wait before it writes global memory, or
// reads any that is not a constant.
__device__ __forceinline__ void admit_later_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ __forceinline__ void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The compiler would be free to move a load of read-only memory above that wait. It cannot if the address comes later.
template <class T> __device__ __forceinline__ T* tensor_at(void* address) {
#ifdef __CUDA_ARCH__
  asm volatile("" : "+l"(address)::"memory");
  __builtin_assume(__isGlobal(address));
#endif
  return static_cast<T*>(__builtin_assume_aligned(address, 16));
}
