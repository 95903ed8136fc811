"""Tune PyTorch programs and models from an empty store, export them, time each beside its peers, and write JSON.

python -m benchmarks.programs programs --time 30s --jobs 4 -o programs.json
python -m benchmarks.programs models --time 120s --also-after 45s -o models.json
python -m benchmarks.programs cpu-models mine.py:attention_block --target host

In `file.py:name`, the name is of a callable that gives a module and a tuple of its float32 inputs.
"""

import argparse
import json
import os
import re
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import geometric_mean

import torch

import tunespace as ts
from benchmarks.programs import processes
from benchmarks.programs.catalog import PARTS, SUITE
from benchmarks.programs.contest import PEERS
from benchmarks.searches import is_a_cpu
from tunespace.machine import usable_cpus
from tunespace.operations.tune import parse_time

_GPU_ROUNDS = 3  # the rows that each job prepares before any is timed; each holds the card's memory until then
_POLL_SECONDS = 0.05
# glibc hands large blocks back to the system, and PyTorch would then pay for fresh pages in every call on a CPU.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 34)}


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", nargs="+", help=f"parts ({', '.join(PARTS)}), file.py:name, or {', '.join(SUITE)}")
    parser.add_argument("-o", "--output", type=Path, default=Path("programs.json"))
    parser.add_argument("--target", default="cuda", help="cuda, or host")
    parser.add_argument("--time", type=parse_time, default="30s", help="the most tuning for each row")
    parser.add_argument("--also-after", type=parse_time, action="append", default=[], help="time an earlier state too")
    parser.add_argument("--jobs", type=int, default=1, help="rows that are tuned side by side, on split cores")
    parser.add_argument("--turns", type=int, default=8, help="timings of each contender; more suit a noisy machine")
    parser.add_argument("--only", action="append")
    parser.add_argument("--without", action="append")
    parser.add_argument("--skip", action="append", default=[], choices=PEERS, help="leave a peer out")
    parser.add_argument("--max-autotune", action="store_true", help="for torch.compile")
    parser.add_argument("--stores", type=Path, help="keep each row's store and timeline in this folder")
    parser.add_argument("--no-tune", action="store_true", help="time what --stores holds")
    parser.add_argument("--patience", type=parse_time, default="3m", help="beyond --time, before a row is given up")
    arguments = parser.parse_args()
    arguments.names = list(dict.fromkeys(name for what in arguments.what for name in PARTS.get(what, [what])))
    for name in arguments.names:
        if name not in SUITE and not Path(name.rpartition(":")[0]).is_file():
            parser.error(f"{name} is neither in the suite nor a name in a file that exists")
    if not 1 <= arguments.jobs <= usable_cpus():
        parser.error(f"--jobs must be between 1 and {usable_cpus()}")
    if arguments.no_tune and not arguments.stores:
        parser.error("--no-tune needs --stores")
    arguments.on_cpu = is_a_cpu(arguments.target)
    return arguments


class Row:
    """One program on its way: it is tuned while its peers compile, and is timed later, when the machine is quiet."""

    def __init__(self, name, arguments, scratch, cores):
        self.figures, self.cores = {"program": name}, cores
        self._name, self._arguments, self._folder = name, arguments, Path(tempfile.mkdtemp(dir=scratch))
        self._tuner = self._contest = self._libraries = None
        self._preparing = []
        store = (arguments.stores or self._folder) / (re.sub(r"[^\w-]", "_", name) + ".db")
        with self._failing_alone():
            if store.exists() != arguments.no_tune:
                raise processes.RowFailed(f"{store} must exist for --no-tune, and must not for tuning")
            self._tuner = self._start(processes.tune, store)
            if not arguments.on_cpu:  # on a CPU, the peers' compilers would disturb the search's timings
                self._contest = self._start(processes.compete)

    def _start(self, work, *more):
        patience = self._arguments.time + self._arguments.patience
        child = processes.Child(self.cores, patience, work, self._name, self._arguments, self._folder, *more)
        self._preparing.append(child)
        return child

    @contextmanager
    def _failing_alone(self):
        try:
            yield
        except processes.RowFailed as error:
            self.figures["failure"] = str(error)
            self.close()

    @property
    def is_preparing(self):
        return bool(self._preparing)

    def advance(self):
        """Take the answers that have come."""
        with self._failing_alone():
            for child in [child for child in self._preparing if child.is_due]:
                self._preparing.remove(child)
                if child is self._tuner:
                    figures, self._libraries = child.answer()
                    child.close()
                    self._contest = self._contest or self._start(processes.compete)
                else:
                    figures = child.answer()
                self.figures |= figures

    def time(self):
        with self._failing_alone():
            if "failure" not in self.figures:
                self.figures |= self._contest.ask(self._libraries)
        self.close()

    def close(self):
        for child in filter(None, (self._tuner, self._contest)):
            child.close()
        self._preparing = []


def prepared_rows(names, arguments, scratch, stack):
    """Yield each row once it is tuned and its peers are compiled. A row starts as soon as a share of cores is free."""
    cores, jobs = sorted(os.sched_getaffinity(0))[: usable_cpus()], min(arguments.jobs, len(names))
    free = [cores[job * len(cores) // jobs : (job + 1) * len(cores) // jobs] for job in range(jobs)]
    waiting, running = list(names), []
    while waiting or running:
        while waiting and free:
            running.append(Row(waiting.pop(0), arguments, scratch, free.pop()))
            stack.callback(running[-1].close)
        time.sleep(_POLL_SECONDS)
        for row in list(running):
            row.advance()
            if not row.is_preparing:
                running.remove(row)
                free.append(row.cores)
                yield row


def line_of(row):
    if "failure" in row:
        return f"{row['program']}: FAILS: {row['failure']}"
    times = ", ".join(f"{name} {seconds * 1e6:.1f} us" for name, seconds in row["seconds"].items())
    tuning = f"{row.get('trials', 0)} trials in {row.get('tuning_seconds', 0):.0f} s"
    missing = "".join(f"; no {name}: {why[:150]}" for name, why in row["unavailable"].items())
    return (
        f"{row['program']}: {row.get('ratio', 0):.2f} ({times}); {row['kernels_launched']} kernels, {tuning}{missing}"
    )


def print_summary(rows):
    for contender in dict.fromkeys(contender for row in rows for contender in row.get("ratios", ())):
        ratios = {row["program"]: row["ratios"][contender] for row in rows if contender in row.get("ratios", ())}
        mean, lowest = geometric_mean(ratios.values()), min(ratios, key=ratios.get)
        print(f"{contender}, {len(ratios)} rows: geometric mean {mean:.3f}, lowest {ratios[lowest]:.2f} ({lowest})")
    if failed := [row["program"] for row in rows if "ratio" not in row]:
        print(f"without a ratio: {', '.join(failed)}")


def main():
    arguments, rows = parse_arguments(), []
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # a pool for each row would crowd out the builders
    os.environ.update(_KEEP_FREED_MEMORY if arguments.on_cpu else {})  # for the rows' processes
    report = {"torch": torch.__version__, "tunespace": ts.__version__, "time": arguments.time, "jobs": arguments.jobs}
    for folder in filter(None, (arguments.stores, arguments.output.parent)):
        folder.mkdir(parents=True, exist_ok=True)

    def save():
        arguments.output.write_text(json.dumps(report | {"rows": rows}, indent=1) + "\n")

    at_once = arguments.jobs * (1 if arguments.on_cpu else _GPU_ROUNDS)
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        if not arguments.no_tune:  # tuning starts from an empty cache too
            os.environ["TUNESPACE_CACHE"] = scratch
        for first in range(0, len(arguments.names), at_once):
            ready = []
            for row in prepared_rows(arguments.names[first : first + at_once], arguments, scratch, stack):
                ready.append(row)
                rows.append(row.figures)
                save()
            for row in ready:
                row.time()
                save()
                print(line_of(row.figures), flush=True)
    print_summary(rows)


if __name__ == "__main__":
    main()
