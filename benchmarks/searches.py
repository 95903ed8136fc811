"""Tune several workloads side by side. The searches divide the cores, and take turns at a GPU."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import tunespace as ts
from tunespace.machine import usable_cpus


def is_a_cpu(target):
    return target.split()[0] in ("host", "llvm")


def add_search_flags(parser):
    parser.add_argument("--time", default="60s", help="the most tuning for each workload")
    parser.add_argument("--trials", type=int)
    parser.add_argument("--jobs", type=int, default=1, help="workloads that are tuned side by side, for a GPU")
    parser.add_argument("--only", action="append")
    parser.add_argument("--without", action="append")
    parser.add_argument("--no-tune", action="store_true", help="time what --db holds")


def tune_all(specs, target, db, arguments, numerics=()):
    """Tune each spec by a command of its own. Returns the seconds that each took, or nothing under `--no-tune`."""
    jobs = 1 if is_a_cpu(target) else arguments.jobs  # a CPU must be quiet while it is timed
    flags = [f"--target={target}", f"--db={db}", f"--time={arguments.time}", f"--jobs={max(1, usable_cpus() // jobs)}"]
    flags += [f"--trials={arguments.trials}"] if arguments.trials else []
    flags += [f"--only={name}" for name in arguments.only or ()]
    flags += [f"--without={name}" for name in arguments.without or ()]
    flags += [f"--set=numerics.{name}=true" for name in numerics]

    def tune(spec):
        command = [sys.executable, "-m", "tunespace", "tune", spec, *flags, "--json"]
        if (done := subprocess.run(command, capture_output=True, text=True)).returncode != 0:
            sys.exit(f"tuning {spec} failed: {done.stdout}{done.stderr}")
        run = json.loads(done.stdout)
        print(f"tuned {spec}: {run['tasks'][0]['trials']} trials in {run['seconds']:.0f} s", flush=True)
        return run["seconds"]

    with ThreadPoolExecutor(jobs) as searches:
        return {} if arguments.no_tune else dict(zip(specs, searches.map(tune, specs), strict=True))


def stored_best(spec, space, db):
    """The best result for a spec. With `--no-tune` the store may have none, and the benchmark then ends."""
    if (result := ts.best(spec, space, db=db)) is None:
        sys.exit(f"{db} has no result for {spec}")
    return result
