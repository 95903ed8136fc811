"""Run the kernel in this folder, for a profiler or a debugger. It needs only TVM's runtime and NumPy.

usage: python run.py [CALLS]        as in `perf record python run.py 1000`, or `ncu python run.py 1`
"""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 - it gives NumPy the types bfloat16 and float8
import numpy as np
import tvm


def main(folder: Path, calls: int) -> None:
    candidate = json.loads((folder / "candidate.json").read_text())
    os.environ.setdefault("TVM_NUM_THREADS", str(candidate["threads"]))
    device = tvm.runtime.Device(candidate["device_type"], 0)

    def argument(entry: dict[str, Any]) -> Any:
        if "value" in entry:
            return entry["value"]
        return tvm.runtime.tensor(np.fromfile(folder / entry["file"], entry["dtype"]).reshape(entry["shape"]), device)

    kernel = tvm.runtime.load_module(str(folder / "kernel.so"))["main"]
    arguments, start = list(map(argument, candidate["arguments"])), time.perf_counter()
    for _ in range(calls):
        kernel(*arguments)
    device.sync()
    print(f"{calls} calls of candidate {candidate['id']} took {time.perf_counter() - start:.3g} s by the host's clock")


if __name__ == "__main__":
    main(Path(__file__).resolve().parent, int(sys.argv[1]) if sys.argv[1:] else 100)
