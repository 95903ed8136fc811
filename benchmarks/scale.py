"""How the store and the search behave as they grow.

python -m benchmarks.scale store trials tasks guess
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import geometric_mean, median

import tvm

import tunespace as ts
from tunespace.measure.reference import build_reference
from tunespace.measure.runner import Runner
from tunespace.operations.export_database import export_database
from tunespace.operations.import_database import import_database
from tunespace.store.meta_schedule import RECORDS
from tunespace.store.store import Store
from tunespace.workloads.sources import load_workload

SPEC = "matmul:64x64x64:f32"
GUESSED = ["matmul:768x640x896:f32", "dense:77x2048x512:f32+bias+gelu", "conv2d:1x28x28x96x160x3x3:f32+relu"]
GUESSED += ["gemv:3000x2000:f32", "softmax:512x1000:f32", "layer_norm:300x1024:f32", "batch_matmul:12x100x100x64:f32"]
_LOOK_UP = f"""
import sys, time, tunespace as ts
def kilobytes(name):  # getrusage would count the parent's peak too
    return int(open("/proc/self/status").read().split(name + ":")[1].split()[0])
ts.best("{SPEC}", db="absent.db")
before, start = kilobytes("VmRSS"), time.monotonic()
assert ts.best("{SPEC}", db=sys.argv[1])
print([time.monotonic() - start, (kilobytes("VmHWM") - before) >> 10])
"""


def timed(call):
    start = time.monotonic()
    call()
    return round(time.monotonic() - start, 2)


def store(folder):
    """One real trace under many names, all for one workload, which is the worst case for a look-up."""
    ts.tune(SPEC, trials=1, only="cpu-microkernel", db=folder / "seed.db")
    export_database(folder / "seed.db", folder, None, 1)
    index, ((instructions, decisions), _, target, arguments) = json.loads(
        (folder / RECORDS).read_text().splitlines()[0]
    )
    for count in (25_000, 50_000, 100_000):
        with (folder / RECORDS).open("w") as file:
            for i in range(count):
                trace = [[*instructions, ["GetSBlock", [], ["root", "main"], [f"b{1000 + i}"]]], decisions]
                print(json.dumps([index, [trace, [1 + i], target, arguments]]), file=file)
        first, second = folder / f"{count}.db", folder / f"{count}-merged.db"
        row = {"records": count, "import": timed(partial(import_database, folder, first, "host"))}
        row["look up, s and MB"] = json.loads(subprocess.check_output([sys.executable, "-c", _LOOK_UP, first]))
        with Store(first) as source, Store(second, writable=True) as merged:
            row |= {"merge": timed(partial(merged.merge, source)), "prune": timed(partial(merged.prune, 10))}
        yield row


def trials(folder):
    ts.tune("matmul:192x256x384:f32", trials=2000, db=folder / "trials.db")
    with Store(folder / "trials.db") as kept:
        times = [record.elapsed for _, record in kept.history()]
    yield {
        f"seconds a trial, to {200 * i + 400}": round((b - a) / 200, 3)
        for i, (a, b) in enumerate(pairwise(times[199::200]))
    }


def tasks(folder):
    mod = tvm.IRModule({f"f{i}": load_workload(f"dense:{8 + i}x256x256:f32+bias").func for i in range(100)})
    run = ts.tune_model(mod, trials=200, db=folder / "tasks.db")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    yield {
        "tasks with a kernel": sum(task.best is not None for task in run.tasks),
        "seconds": run.seconds,
        "peak MB": peak,
    }


def guess(folder):
    """The speed of `--trials 0` over that of a search, on shapes outside the suite."""
    space, ratios = ts.resolve(), {}
    for spec in GUESSED:
        workload = load_workload(spec)
        results = [ts.tune(workload, space, trials=n, db=folder / "guess.db") for n in (0, 48)]
        binaries = [space.backend.package(result.module(), space.target) for result in results]
        with Runner(space.backend, space.context, 60) as runner:
            runner.load(workload, build_reference(workload, space.backend, space.target))
            ratios[spec] = round(median(b / a for a, b in (runner.compare(binaries) for _ in range(3))), 2)
    yield ratios | {"geometric mean": geometric_mean(ratios.values())}


def main():
    parts = {part.__name__: part for part in (store, trials, tasks, guess)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=parts)
    for part in parser.parse_args().parts:
        with tempfile.TemporaryDirectory() as folder:
            for row in parts[part](Path(folder)):
                print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
