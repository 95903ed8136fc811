"""Tune a product in float32 and in each 8-bit signedness for one CPU target, and time the five kernels in turns.

python -m benchmarks.eight_bit dense:512x1024x1024 --target "llvm -mcpu=haswell"
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import tunespace as ts
from benchmarks import peers
from benchmarks.run import relative_error
from benchmarks.timing import Contender, interleaved
from tunespace.workloads.sources import load_workload
from tunespace.workloads.specs import parse_spec

TYPES = ("f32", "u8i8", "i8u8", "i8", "u8")


def tuned_contender(text, space, trials, db):
    spec, workload = parse_spec(text), load_workload(text)
    kernel = ts.tune(workload, space, trials=trials, db=db).kernel
    *inputs, output = arguments = peers.random_arguments(workload, "cpu")
    kernel(*arguments)
    exact = peers.torch_function(spec)(*(tensor.double() for tensor in peers.for_torch(spec, inputs)))
    if not (error := relative_error(output, exact)) <= (1e-4 if output.is_floating_point() else 0):
        raise ValueError(f"{text} has wrong values: relative error {error:.1e}")
    return Contender([partial(kernel, *arguments)], on_gpu=False)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("products", nargs="+", help="specs without their type")
    parser.add_argument("--target", default="host")
    parser.add_argument("--only", action="append")
    parser.add_argument("--trials", type=int, default=24)
    parser.add_argument("--turns", type=int, default=9)
    arguments = parser.parse_args()
    space = ts.resolve(arguments.target, only=arguments.only)
    with tempfile.TemporaryDirectory() as folder:
        tune = partial(tuned_contender, space=space, trials=arguments.trials, db=Path(folder, "store.db"))
        for product in arguments.products:
            seconds = interleaved({dtype: tune(f"{product}:{dtype}") for dtype in TYPES}, 0.1, arguments.turns)
            ratios = ", ".join(f"{dtype} {seconds['f32'] / seconds[dtype]:.2f}" for dtype in TYPES[1:])
            print(f"{product}: float32 takes {seconds['f32'] * 1e6:.0f} us; speed over it: {ratios}", flush=True)


if __name__ == "__main__":
    main()
