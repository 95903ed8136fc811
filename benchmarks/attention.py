"""Tune attention from an empty store, time it beside PyTorch's kernels, and write JSON.

python -m benchmarks.attention plain variants -o attention.json
python -m benchmarks.attention plain --only attention-mma --peer flash
python -m benchmarks.attention cpu attention:2x8x300x300x64:f32:causal=1 --target host
"""

import argparse
import json
import math
import statistics
import tempfile
from functools import partial
from pathlib import Path

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

import tunespace as ts
from benchmarks.searches import add_search_flags, stored_best, tune_all
from benchmarks.timing import checked, interleaved
from tunespace.measure.timing import buffer_sets
from tunespace.workloads.sources import load_workload
from tunespace.workloads.specs import parse_spec

PARTS = {
    "plain": [
        "attention:4x32x4096x4096x128:bf16:kv_heads=8:causal=1",
        "attention:1x16x16384x16384x128:bf16",
        "attention:2x8x4096x4096x256:bf16:kv_heads=4:causal=1",
        "attention:32x12x512x512x64:bf16",
        "attention:64x12x197x197x64:bf16",
        "attention:1x32x1x8192x128:bf16:kv_heads=8",
        "attention:64x32x1x2048x128:bf16:kv_heads=8",
    ],
    "variants": [
        "attention:4x32x4096x4096x128:bf16:kv_heads=8:causal=1:window=1024:cap=50",
        "attention:32x12x512x512x64:bf16:alibi=1",
        "attention:32x12x512x512x64:bf16:padding=1",
    ],
    "cpu": ["attention:8x12x512x512x64:f32", "attention:16x12x197x197x64:f32"],
}
BACK_ENDS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
PEERS = (*BACK_ENDS, "flex")


class Row:
    """One spec, with sets of random inputs, and the functions that PyTorch needs to compute the same."""

    def __init__(self, spec, space):
        self.workload, parsed = load_workload(spec), parse_spec(spec)
        self.batch, self.heads, self.queries, self.keys, _ = parsed.sizes
        self.options, self.device = parsed.options, "cuda" if space.target.is_gpu else "cpu"
        if unknown := self.options.keys() - {"kv_heads", "causal", "window", "cap", "alibi", "padding"}:
            raise ValueError(f"the peers are not told about {', '.join(unknown)}")
        self.slopes = 2 ** (-8 * torch.arange(1, self.heads + 1, device=self.device) / self.heads)
        lengths = torch.randint(self.keys // 2, self.keys + 1, (self.batch, 1), generator=torch.manual_seed(0))
        self.is_valid = (torch.arange(self.keys) < lengths).to(self.device)
        size = sum(parameter.nbytes for parameter in self.workload.parameters)
        self.sets = [self._arguments() for _ in range(buffer_sets(size, space.backend, space.target))]

    def _arguments(self):
        given = {"slopes": self.slopes, "is_valid": self.is_valid}
        return [
            given[each.name]
            if each.name in given
            else torch.randn(each.shape, dtype=getattr(torch, each.dtype), device=self.device)
            for each in self.workload.parameters
        ]

    def change(self, score, b, h, i, j):
        if cap := self.options.get("cap"):
            score = cap * torch.tanh(score * (1 / cap))
        return score + self.slopes[h] * (j - i - (self.keys - self.queries)) if self.options.get("alibi") else score

    def is_seen(self, b, h, i, j):
        behind, seen = i + (self.keys - self.queries) - j, j >= 0
        if self.options.get("causal"):
            seen = behind >= 0
        if window := self.options.get("window"):
            seen = seen & (behind.abs() < window)
        return seen & self.is_valid[b, j] if self.options.get("padding") else seen

    def exact(self):
        """The result on the first set, one head at a time, in float32 on a GPU and in float64 on a CPU."""
        q, k, v = (x.float() if x.is_cuda else x.double() for x in self.sets[0][:3])
        i, j = torch.arange(self.queries, device=self.device)[:, None], torch.arange(self.keys, device=self.device)
        b, result = torch.arange(self.batch, device=self.device)[:, None, None], []
        for h in range(self.heads):
            shared = h // (self.heads // k.shape[1])
            scores = self.change(q[:, h] @ k[:, shared].mT / math.sqrt(q.shape[-1]), b, h, i, j)
            result.append(scores.masked_fill(~self.is_seen(b, h, i, j), -math.inf).softmax(-1) @ v[:, shared])
        return torch.stack(result, 1)

    def calls_of(self, function):
        return [partial(function, *each[:3]) for each in self.sets], function(*self.sets[0][:3])

    def ours(self, kernel):
        kernel(*self.sets[0])
        return [partial(kernel, *each) for each in self.sets], self.sets[0][-1]

    def fused(self, back_end, as_rows=False):
        """With `as_rows`, the heads that share keys pass for queries of one head, which some back ends prefer."""
        causal = bool(self.options.get("causal"))
        if self.options.keys() - {"kv_heads", "causal", "padding"} or (causal and self.queries != self.keys):
            raise ValueError("scaled_dot_product_attention has no such option")
        mask = self.is_valid[:, None, None] if self.options.get("padding") else None

        def attend(q, k, v):
            rows = q.view(*k.shape[:2], -1, q.shape[-1]) if as_rows else q
            with sdpa_kernel(back_end):
                grouped = rows.shape[1] != k.shape[1]
                return scaled_dot_product_attention(rows, k, v, mask, is_causal=causal, enable_gqa=grouped).reshape(
                    q.shape
                )

        return self.calls_of(attend)

    def flex(self):
        """The block mask is made once, outside the timing. Only a variant, where it leads, gets the autotuner."""
        torch.compiler.reset()
        given = {"enable_gqa": "kv_heads" in self.options}
        if self.options.keys() & {"cap", "alibi"}:
            given["score_mod"] = lambda score, b, h, i, j: self.change(score, b, h, i, j)
        if self.options.keys() & {"causal", "window", "padding"}:
            batch = self.batch if "padding" in self.options else None
            sizes = batch, None, self.queries, self.keys
            given["block_mask"] = create_block_mask(lambda b, h, i, j: self.is_seen(b, h, i, j), *sizes, self.device)
        is_variant = self.options.keys() - {"kv_heads", "causal"}
        compiled = torch.compile(
            flex_attention, mode="max-autotune-no-cudagraphs" if is_variant else None, dynamic=False
        )
        return self.calls_of(partial(compiled, **given))

    def peers(self, names):
        if self.device == "cpu":
            return {"flash": partial(self.fused, SDPBackend.FLASH_ATTENTION)}
        makers = {name: partial(self.fused, BACK_ENDS[name]) for name in names if name in BACK_ENDS}
        if self.queries == 1 and "kv_heads" in self.options:
            makers |= {f"{name}, heads as rows": partial(make, as_rows=True) for name, make in makers.items()}
        return makers | ({"flex": self.flex} if "flex" in names else {})

    def times(self, makers, report):
        exact = self.exact()
        tolerance = max(1e-5, torch.finfo(self.sets[0][-1].dtype).eps)
        on_gpu = self.device == "cuda"
        contenders = checked(makers, lambda got: float((got - exact).norm() / exact.norm()), tolerance, on_gpu, report)
        return interleaved(contenders, *((0.01, 10) if on_gpu else (0.1, 8)))


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", nargs="+", help=f"parts ({', '.join(PARTS)}) or specs")
    parser.add_argument("-o", "--output", type=Path, default=Path("attention.json"))
    parser.add_argument("--target", help="by default cuda, and host for the part cpu")
    parser.add_argument("--peer", action="append", choices=PEERS, help="by default, all")
    add_search_flags(parser)
    parser.add_argument("--db", type=Path, help="keep the store here, instead of throwing it away")
    return parser.parse_args()


def measure(spec, space, db, arguments):
    row, result = Row(spec, space), stored_best(spec, space, db)
    report = {"workload": spec, "device": space.backend.device_name(space.target), "family": result.family}
    report |= {"knobs": result.knobs}
    if space.target.is_cpu:
        torch.set_num_threads(space.target.cores)
    makers = {"tunespace": partial(row.ours, result.kernel), **row.peers(arguments.peer or PEERS)}
    report["seconds"] = seconds = row.times(makers, report)
    report["ratios"] = {name: each / seconds["tunespace"] for name, each in seconds.items() if name != "tunespace"}
    report["ratio"] = min(report["ratios"].values(), default=math.nan)
    return report


def main():
    arguments, rows = parse_arguments(), []
    with tempfile.TemporaryDirectory() as folder:
        for what in arguments.what:
            target, specs = arguments.target or ("host" if what == "cpu" else "cuda"), PARTS.get(what, [what])
            space = ts.resolve(target, only=arguments.only, without=arguments.without)
            tuning_seconds = tune_all(specs, target, db := arguments.db or Path(folder, "store.db"), arguments)
            for spec in specs:
                rows.append(row := measure(spec, space, db, arguments) | {"tuning_seconds": tuning_seconds.get(spec)})
                arguments.output.write_text(json.dumps({"torch": torch.__version__, "rows": rows}, indent=1) + "\n")
                times = ", ".join(f"{name} {seconds * 1e6:.1f} us" for name, seconds in row["seconds"].items())
                print(f"{spec}: {row['ratio']:.3f} ({times})", flush=True)
            if len(specs) > 1:
                mean = statistics.geometric_mean(row["ratio"] for row in rows[-len(specs) :])
                print(f"{what}: geometric mean {mean:.3f}", flush=True)


if __name__ == "__main__":
    main()
