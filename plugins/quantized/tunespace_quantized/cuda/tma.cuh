// Copies by the tensor memory accelerator. Shared addresses are 32-bit offsets.
using TensorMap = unsigned long long;  // its address, as TVM passes it

// Beyond a matrix's edges, a box is filled with zeros.
DEVICE void load_box(TensorMap map, unsigned to, unsigned barrier, int along, int line) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4}], [%2];"
               ::"r"(to), "l"(map), "r"(barrier), "r"(along), "r"(line) : "memory");
}
