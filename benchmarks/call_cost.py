"""Time what one call of a delivered kernel costs on the host, beside TVM's unchecked call and one of PyTorch's.

python -m benchmarks.call_cost cuda
"""

import argparse
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

import torch
import tvm_ffi

import tunespace as ts
from benchmarks import peers
from tunespace.workloads.sources import load_workload

SPECS = ("sum:8x64:f32", "dense:64x64x64:f16+bias+relu", "sum:4096x64:f32:axis=0")
"""These are so small that the device keeps up with the host."""

_CALLS, _ROUNDS = 200, 200


def microseconds(call, synchronize):
    """The median time for which a call keeps Python waiting. Each round starts with an empty queue."""
    samples = []
    for _ in range(_ROUNDS):
        synchronize()
        start = time.perf_counter()
        for _ in range(_CALLS):
            call()
        samples.append((time.perf_counter() - start) / _CALLS)
    return 1e6 * median(samples)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("target")
    parser.add_argument("specs", nargs="*", default=SPECS)
    parser.add_argument("--only", action="append")
    arguments = parser.parse_args()
    space = ts.resolve(arguments.target, only=arguments.only)
    device, synchronize = ("cuda", torch.cuda.synchronize) if space.target.is_gpu else ("cpu", lambda: None)
    for spec in arguments.specs:
        with tempfile.TemporaryDirectory() as folder:
            result = ts.tune(spec, space, trials=6, db=Path(folder, "store.db"))
            call = partial(result.kernel, *(tensors := peers.random_arguments(load_workload(spec), device)))
        peer = partial(torch.neg, tensors[-1], out=torch.empty_like(tensors[-1]))
        bare = partial(result.kernel._function, *map(tvm_ffi.from_dlpack, tensors))
        ours, launches, theirs = (microseconds(each, synchronize) for each in (call, bare, peer))
        print(f"{spec} ({result.family}): {ours:.1f} us; unchecked {launches:.1f} us; torch.neg {theirs:.1f} us")


if __name__ == "__main__":
    main()
