"""tunespace, then stock MetaSchedule: their kernels, their wall times, and how soon ours is level.

python benchmarks/versus_stock.py matmul:1024x1024x1024:f16:f16 --our-trials 64 --without hopper_wgmma --without cutlass
python benchmarks/versus_stock.py dense:128x768x768:f32 --target host --trials 256 --our-trials 48 --seed 1

MetaSchedule gets its best case: its default builder spends its time limit importing tensor intrinsics, so it
is given one that does not. Its wall time leaves out starting Python and importing TVM; ours includes both.
Ours runs twice, the second time without kernel rules, so that the search's own gain shows. Stock is reported
after each round of 64 trials.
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
from math import inf
from pathlib import Path
from statistics import mean, median

import tvm
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms

import tunespace as ts
from tunespace.api import KernelRule
from tunespace.measure.reference import build_reference
from tunespace.measure.runner import Runner
from tunespace.search import jobs
from tunespace.search.kinds import assign
from tunespace.store.store import Store
from tunespace.workloads.sources import load_workload


def tune_with_stock(func, target, trials, seed, folder):
    """After each round: the trials and wall time so far, and the best schedule."""
    cores, start, measured, rounds = len(os.sched_getaffinity(0)), time.monotonic(), [], []

    @derived_object
    class Note(ms.measure_callback.PyMeasureCallback):
        def apply(self, scheduler, task, candidates, built, results):
            for candidate, result in zip(candidates, results, strict=True):
                measured.append((mean(map(float, result.run_secs)) if result.run_secs else inf, candidate.sch))
            if (best := min(measured, key=lambda pair: pair[0]))[0] < inf:
                rounds.append(({"trials": len(measured), "wall": time.monotonic() - start}, best[1]))

    builder = ms.builder.LocalBuilder(
        max_workers=cores if target.kind.name == "llvm" else max(1, cores - 2),
        timeout_sec=40,
        f_build=lambda mod, target, _: __import__("tvm").tirx.build(mod, target=target),
    )
    logging.disable(logging.INFO)
    with contextlib.redirect_stdout(sys.stderr):
        options = {"builder": builder, "measure_callbacks": [*ms.MeasureCallback.create("default"), Note()]}
        ms.tune_tir(func, target, folder, trials, seed=seed, num_tuning_cores=cores, **options)
    return rounds


def tune_with_ours(arguments, without, db):
    """Its wall time, and each kernel that was the best so far, with when it was measured."""
    flags = [f"--target={arguments.target}", f"--trials={arguments.our_trials or arguments.trials}", f"--db={db}"]
    flags += [f"--seed={arguments.seed}", *(f"--without={name}" for name in without)]
    start = time.monotonic()
    subprocess.run([sys.executable, "-m", "tunespace", "tune", arguments.spec, *flags], check=True, stdout=sys.stderr)
    wall, space, workload = time.monotonic() - start, ts.resolve(arguments.target), load_workload(arguments.spec)
    families, leaders = {family.name: family for family in space.families}, []
    with Store(db) as store:
        for key, record in store.history():
            if record.seconds and (not leaders or record.rank < leaders[-1][0].rank):
                assignment = assign(families[record.family], workload, space.backend)
                leaders.append((record, jobs.build(assignment, store.recipe(key, record.candidate))))
    return wall, leaders


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("spec")
    parser.add_argument("--trials", type=int, default=256)
    parser.add_argument("--our-trials", type=int, help="by default, as many as stock's")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--target", default="nvidia/nvidia-h100")
    parser.add_argument("--without", action="append", default=[])
    arguments = parser.parse_args()
    workload, space = load_workload(arguments.spec), ts.resolve(arguments.target)
    target = tvm.target.Target(arguments.target) if arguments.target in tvm.target.list_tags() else space.target.tvm
    kernel_rules = [component.name for component in space.components if isinstance(component, KernelRule)]
    space.backend.prepare(space.target)  # stock's runner inherits the number of threads

    with tempfile.TemporaryDirectory() as folder:
        choices = {"tunespace": arguments.without, "without kernel rules": arguments.without + kernel_rules}
        ours = {
            name: tune_with_ours(arguments, excluded, Path(folder, f"{name}.db")) for name, excluded in choices.items()
        }
        theirs = tune_with_stock(workload.func, target, arguments.trials, arguments.seed, folder)

    # Each is compiled as its own tuner would, and all are checked and timed in turns by one runner.
    binaries = [space.backend.package(tvm.tirx.build(sch.mod, target), space.target) for _, sch in theirs]
    binaries += [binary for _, leaders in ours.values() for _, binary in leaders]
    with Runner(space.backend, space.context, timeout=60) as runner:
        runner.load(workload, build_reference(workload, space.backend, space.target))
        for binary in binaries:
            outcome = runner.measure(binary, "benchmark")
            assert isinstance(outcome, float), outcome
        times = list(map(median, zip(*(runner.compare(binaries) for _ in range(5)), strict=True)))
    report = {"workload": workload.name, "device": space.backend.device_name(space.target), "seed": arguments.seed}
    report["stock"] = [progress | {"seconds": times.pop(0)} for progress, _ in theirs]
    their_seconds = min(trial["seconds"] for trial in report["stock"])
    for name, (wall, leaders) in ours.items():
        timed = [(record, times.pop(0)) for record, _ in leaders]
        level = next((record.elapsed for record, seconds in timed if seconds <= their_seconds), None)
        report[name] = {"seconds": timed[-1][1], "family": timed[-1][0].family, "wall": wall, "level_after": level}
    print(json.dumps(report))


if __name__ == "__main__":
    main()
