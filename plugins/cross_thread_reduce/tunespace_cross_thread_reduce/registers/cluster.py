"""Blocks that share a row fold their results through each other's shared memory, on CUDA from sm90 on.

TVM's own reduction across threads does not lower in a kernel that has a cluster, so this one does that part too.
"""

import tvm.tirx.script.builder as T
from tvm import tirx
from tvm.ir import Expr, Var
from tvm.script import tirx as script

from tunespace.kit import ir
from tunespace_cross_thread_reduce.registers.problem import Reduction

WARP = 32

_FOLDS = {tirx.Add: "a + b", tirx.Max: "max(a, b)", tirx.Min: "min(a, b)"}

# Each warp posts its result to every block. A block reads only its own memory, so it may leave when it likes.
_SHARE = """template <class T, class Start> __device__ __forceinline__ void NAME(T* own, Start start) {
  __shared__ T mailbox[BLOCKS * WARPS];
  const auto fold = [](T a, T b) { return FOLD; };
  const auto across_warp = [&](T x) {
    for (int apart = 16; apart; apart /= 2) x = fold(x, __shfl_xor_sync(0xffffffff, x, apart));
    return x;
  };
  const unsigned lane = threadIdx.x % 32;
  const T ours = across_warp(*own);
  // Only a block that has started can be written to.
  if (IS_FIRST) asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
  T* slot = mailbox + blockIdx.x % BLOCKS * WARPS + threadIdx.x / 32;
  if (lane < BLOCKS) *(T*)__cluster_map_shared_rank(slot, lane) = ours;
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
  T total = start;
  for (int i = lane; i < BLOCKS * WARPS; i += 32) total = fold(total, mailbox[i]);
  *own = across_warp(total);
}
"""


def share_in_cluster(reduction: Reduction, own: Var, blocks: int, threads: int, turn: int) -> Expr:
    """Fold `own` over a cluster's threads, so that each has the result. `turn` counts a kernel's folds from 0."""
    name = f"share_{turn}_among_{blocks}"
    words = {"NAME": name, "FOLD": _FOLDS[reduction.fold], "BLOCKS": blocks, "WARPS": threads // WARP}
    text = _SHARE
    for word, value in {**words, "IS_FIRST": int(turn == 0)}.items():
        text = text.replace(word, str(value))
    pointer = own.access_ptr("rw", ptr_type=ir.dtype_of(own))
    T.evaluate(script.cuda.func_call(name, pointer, reduction.start, source_code=text))
    return T.Bind(tirx.BufferLoad(own, [0]))
