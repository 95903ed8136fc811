"""Tune workloads from an empty store, then time them beside their peers, and write JSON.

python -m benchmarks.run gemm fused convolution -o results.json
python -m benchmarks.run dense:777x4096x1024:bf16+bias --db kept.db --no-tune
"""

import argparse
import json
import os
import tempfile
from functools import partial
from pathlib import Path

import torch

import tunespace as ts
from benchmarks import peers
from benchmarks.searches import add_search_flags, stored_best, tune_all
from benchmarks.suite import CPU_PARTS, PARTS, USUAL_PARTS
from benchmarks.timing import checked, copy_bandwidth, interleaved
from tunespace.measure.pool import Pool
from tunespace.measure.timing import buffer_sets
from tunespace.runtime.kernel import Kernel
from tunespace.workloads.sources import load_workload
from tunespace.workloads.specs import parse_spec

PEERS = ("torch", "torch.compile", "numpy", "dlight", "prepacked")


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", nargs="*", help=f"parts ({', '.join(PARTS)}) or specs; by default, all but amx")
    parser.add_argument("-o", "--output", type=Path, default=Path("benchmark.json"))
    parser.add_argument("--target", help="by default cuda, and host for the parts cpu and amx")
    parser.add_argument("--turns", type=int, help="how often each contender is timed; more suit a noisy machine")
    parser.add_argument("--numerics", action="append", default=[], choices=("tf32", "tf32x3", "fast_math"))
    add_search_flags(parser)
    parser.add_argument("--db", type=Path, help="keep the store here, instead of throwing it away")
    parser.add_argument("--skip", action="append", default=[], choices=PEERS[1:], help="leave a peer out")
    arguments = parser.parse_args()
    if arguments.no_tune != bool(arguments.db and arguments.db.exists()):
        parser.error("--no-tune needs a --db that exists, and tuning needs one that does not")
    return arguments


def relative_error(got, want):
    return float((torch.as_tensor(got).double() - want).norm() / want.norm())


def contenders_for(spec, workload, space, result, dlight, skipped):
    """By name, what makes a contender's calls on each set of buffers, and the first call's result."""
    device = "cuda" if space.target.is_gpu else "cpu"
    count = buffer_sets(sum(parameter.nbytes for parameter in workload.parameters), space.backend, space.target)
    sets = [peers.random_arguments(workload, device) for _ in range(count)]
    theirs = [peers.for_torch(spec, buffers[:-1]) for buffers in sets]
    exact = peers.torch_function(spec)(*(tensor.double() for tensor in theirs[0]))

    def in_place(kernel):
        sets[0][-1].zero_()
        kernel(*sets[0])
        return [partial(kernel, *buffers) for buffers in sets], sets[0][-1]

    def returning(function, inputs):
        return [partial(function, *tensor) for tensor in inputs], function(*inputs[0])

    def compiled():
        torch.compiler.reset()
        # Triton's products are the best peer where they can fuse an epilogue, and for int8, whose library call is slow.
        wants_triton = set(spec.epilogues) - {"scale"} or spec.types.a == "int8"
        mode = "max-autotune-no-cudagraphs" if wants_triton else "default"
        return returning(torch.compile(peers.torch_function(spec), mode=mode, dynamic=False), theirs)

    def prepacked():
        calls = [partial(peers.prepacked_function(spec, a, b), a) for a, b in theirs]
        return calls, calls[0]()

    makers = {
        "tunespace": lambda: in_place(result.kernel),
        "torch": lambda: returning(peers.torch_function(spec), theirs),
    }
    if device == "cuda":
        makers["torch.compile"] = compiled
        makers["dlight"] = lambda: in_place(Kernel(dlight.result(), workload.parameters, space.backend, space.target))
    elif (function := peers.numpy_function(spec)) is not None:
        makers["numpy"] = lambda: returning(function, [[tensor.numpy() for tensor in each] for each in theirs])
    elif peers.can_prepack(spec):
        makers["prepacked"] = prepacked
    return {name: make for name, make in makers.items() if name not in skipped}, exact


def measure(row, workload, space, result, dlight, skipped, turns):
    makers, exact = contenders_for(parse_spec(row["workload"]), workload, space, result, dlight, skipped)
    dtype = getattr(torch, workload.parameters[-1].dtype)
    tolerance = max(1e-4, 2 * torch.finfo(dtype).eps) if dtype.is_floating_point else 0
    contenders = checked(makers, partial(relative_error, want=exact), tolerance, space.target.is_gpu, row)
    # dlight is timed apart: it is seldom near, and a slow kernel lets the card cool for whoever comes next.
    apart = {name: contenders.pop(name) for name in ["dlight"] if name in contenders}
    seconds, rounds = (0.01, 10) if space.target.is_gpu else (0.1, 6)
    row["seconds"] = interleaved(contenders, seconds, turns or rounds) | interleaved(apart, seconds, 2)
    others = [seconds for name, seconds in row["seconds"].items() if name != "tunespace"]
    row["ratio"] = min(others) / row["seconds"]["tunespace"] if others else None
    if row["part"] == "memory-bound" and space.target.is_gpu:
        row["copy_bandwidth"] = copy_bandwidth()
        row["bandwidth"] = sum(parameter.nbytes for parameter in workload.parameters) / row["seconds"]["tunespace"]


def main():
    arguments = parse_arguments()
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    part_of = {spec: part for part, specs in PARTS.items() for spec in specs}
    chosen = [
        (part_of.get(spec, "other"), spec) for what in arguments.what or USUAL_PARTS for spec in PARTS.get(what, [what])
    ]
    report = {"torch": torch.__version__, "tunespace": ts.__version__, "budget": [arguments.time, arguments.trials]}
    choices = {
        "only": arguments.only,
        "without": arguments.without,
        "numerics": dict.fromkeys(arguments.numerics, True),
    }
    report["choices"] = choices
    rows, tuned = report.setdefault("rows", []), []
    with tempfile.TemporaryDirectory() as folder, Pool(1) as pool:
        if not arguments.db:  # an empty cache too; a kept store is timed again with what it has compiled
            os.environ["TUNESPACE_CACHE"] = folder
        db = arguments.db or Path(folder, "store.db")
        targets = {spec: arguments.target or ("host" if part in CPU_PARTS else "cuda") for part, spec in chosen}
        tuning_seconds = {}
        for target in dict.fromkeys(targets.values()):
            specs = [spec for spec in targets if targets[spec] == target]
            tuning_seconds |= tune_all(specs, target, db, arguments, arguments.numerics)
        for part, spec in chosen:
            space, workload = ts.resolve(targets[spec], **choices), load_workload(spec)
            wanted = space.target.is_gpu and "dlight" not in arguments.skip
            dlight = pool.submit(300, peers.build_dlight, workload, space) if wanted else None
            result = stored_best(spec, space, db)
            row = {"part": part, "workload": spec, "device": space.backend.device_name(space.target)}
            row |= {"tuning_seconds": tuning_seconds.get(spec), "family": result.family, "knobs": result.knobs}
            tuned.append((row, workload, space, result, dlight))

        for row, workload, space, result, dlight in tuned:
            if space.target.is_cpu:
                pool.drain()
                torch.set_num_threads(space.target.cores)
            measure(row, workload, space, result, dlight, arguments.skip, arguments.turns)
            rows.append(row)
            arguments.output.write_text(json.dumps(report, indent=1) + "\n")
            times = ", ".join(f"{name} {seconds * 1e6:.1f} us" for name, seconds in row["seconds"].items())
            print(f"{row['workload']}: {row['ratio'] or 0:.3f} ({times})", *row["unavailable"].items(), flush=True)


if __name__ == "__main__":
    main()
