"""tunespace beside stock MetaSchedule: the same workload, card and number of trials, one after the other.

usage: python benchmarks/versus_stock.py [SPEC] [--trials 64] [--target nvidia/nvidia-h100] [--only NAME]

MetaSchedule gets its best case: its default builder spends its time limit importing tensor intrinsics, so it
is given one that does not. Its wall time leaves out starting Python and importing TVM; ours includes both.
"""

import argparse
import contextlib
import json
import logging
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tvm
from tvm.s_tir import meta_schedule as ms

import tunespace as ts
from tunespace.api import Context, Lowered
from tunespace.measure import Runner
from tunespace.measure.reference import build_reference
from tunespace.workloads import load_workload


def tune_with_stock(func, target, trials, folder):
    cores = len(os.sched_getaffinity(0))
    builder = ms.builder.LocalBuilder(
        max_workers=max(1, cores - 2),
        timeout_sec=40,
        f_build=lambda mod, target, _: __import__("tvm").tirx.build(mod, target=target),
    )
    logging.disable(logging.INFO)
    with contextlib.redirect_stdout(sys.stderr):
        database = ms.tune_tir(func, target, folder, trials, seed=1, num_tuning_cores=cores, builder=builder)
    return ms.tir_integration.compile_tir(database, func, target)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("spec", nargs="?", default="matmul:1024x1024x1024:f16:f16")
    parser.add_argument("--trials", type=int, default=64)
    parser.add_argument("--target", default="nvidia/nvidia-h100")
    parser.add_argument("--only", action="append", default=[])
    parser.add_argument("--db", type=Path, help="keep our store here; it must not exist yet")
    arguments = parser.parse_args()
    workload, space = load_workload(arguments.spec), ts.resolve(arguments.target)
    tag = arguments.target if arguments.target in tvm.target.list_tags() else space.target.tvm

    with tempfile.TemporaryDirectory() as folder:
        db = arguments.db or Path(folder, "ours.db")
        flags = [f"--target={arguments.target}", f"--trials={arguments.trials}", f"--db={db}"]
        flags += [f"--only={x}" for x in arguments.only]
        start = time.monotonic()
        subprocess.run(
            [sys.executable, "-m", "tunespace", "tune", arguments.spec, *flags], check=True, stdout=sys.stderr
        )
        our_wall, start = time.monotonic() - start, time.monotonic()
        theirs = tune_with_stock(workload.func, tvm.target.Target(tag), arguments.trials, folder)
        their_wall = time.monotonic() - start
        ours = ts.best(workload, space, db=db)

    # Each is compiled as its own tuner would, and both are checked and timed by one runner.
    context = Context(space.target)
    binaries = [
        space.backend.build(Lowered(ours.schedule.mod), context),
        space.backend.package(tvm.tirx.build(theirs.mod, tvm.target.Target(tag)), space.target),
    ]
    with Runner(space.backend, context, timeout=60) as runner:
        runner.load(workload, build_reference(workload, space.backend, space.target))
        for binary in binaries:
            outcome = runner.measure(binary, "benchmark")
            assert isinstance(outcome, float), outcome
        our_seconds, their_seconds = runner.compare(binaries)
    report = {
        "workload": workload.name,
        "device": space.backend.device_name(space.target),
        "trials": arguments.trials,
        "tunespace": {"seconds": our_seconds, "wall": our_wall, "family": ours.family},
        "stock": {
            "seconds": their_seconds,
            "wall": their_wall,
            "tensorized": "tensorize" in str(theirs.trace),
        },
        "speed_ratio": their_seconds / our_seconds,
        "wall_ratio": our_wall / their_wall,
    }
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
