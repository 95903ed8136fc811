"""Tokens a second of a seeded Llama at batch 1 on a GPU, beside `torch.compile` with a static cache in a CUDA graph.

python -m benchmarks.llm build --bits 16; python -m benchmarks.llm build --bits 4; python -m benchmarks.llm race
"""

import argparse
import json
import time
from pathlib import Path
from statistics import median

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import tunespace as ts
from benchmarks.timing import copy_bandwidth
from examples.llm.checkpoints import converted
from examples.llm.llama import entry_points

SIZES = {
    "1b": {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True},
    "8b": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
}
CONTEXT, STEPS, ROUNDS = 1024, 128, 5
# The logits' error, as a share of their size. Over 32 layers, eager's own bfloat16 drifts by 7% from its float32.
TOLERANCES = {"1b": 0.05, "8b": 0.08}


def seeded(size):
    config = LlamaConfig(
        vocab_size=128256, num_attention_heads=32, num_key_value_heads=8, max_position_embeddings=8192, **SIZES[size]
    )
    torch.manual_seed(0)
    with torch.device("cuda"):
        return LlamaForCausalLM._from_config(config, dtype=torch.bfloat16).eval()


def llama_of(given, bits):
    return converted(given, bits, CONTEXT + STEPS, torch.bfloat16)


def build(options):
    programs = entry_points(llama_of(seeded(options.size), options.bits), CONTEXT)
    name, started = f"llama-{options.size}-{options.bits}", time.monotonic()
    settings = {"dims": {"tokens.1": options.lengths}, "db": options.folder / f"{name}.db", "jobs": options.jobs}
    run = ts.tune_model(programs, "cuda", time=options.time, **settings)
    tuned = time.monotonic()
    for task in run.tasks:
        best = f"{task.best.seconds * 1e6:8.2f} us {task.best.family} {task.best.knobs}" if task.best else task.reasons
        print(f"{task.weight:6.1f} x {task.name}, {task.trials} trials {task.failures or ''}: {best}", flush=True)
    done = ts.export(programs, options.folder / f"{name}.so", "cuda", **settings)
    print(f"{name}: tuned in {tuned - started:.0f} s, exported in {time.monotonic() - tuned:.0f} s; {done.check}")


def in_a_graph(model, step):
    """A function that runs `step` on the token that it last gave, from one CUDA graph."""
    token, graph = torch.ones(1, 1, dtype=torch.int64, device="cuda"), torch.cuda.CUDAGraph()
    for _ in range(2):
        model.position.fill_(CONTEXT)
        step(token)
    with torch.cuda.graph(graph):
        token.copy_(step(token)[0])

    def run():
        model.position.fill_(CONTEXT)
        for _ in range(STEPS):
            graph.replay()

    run.memory = token  # the graph writes there
    return run


def from_a_library(path, eager, prompt, tolerance):
    """The same for a library, through its ordinary calls, after its logits have been compared with eager's."""
    model = ts.load(path)
    token, _ = model["prefill"](prompt)
    eager.position.zero_()
    eager(prompt)
    for _ in range(4):  # the later of these are replayed
        (_, want), (token, got) = eager(token), model["decode"](token)
        if not (error := ((got - want).float().norm() / want.float().norm()).item()) <= tolerance:
            raise ValueError(f"{path.name} gives wrong logits: their relative error is {error:.1e}")
    position, decode = torch.from_dlpack(model.state["position"]), model["decode"]

    def run():
        position.fill_(CONTEXT)
        latest = token
        for _ in range(STEPS):
            latest, _ = decode(latest)

    return run


def bytes_of_a_step(model):
    """Every weight but the embedding, and the cache up to the middle of the run."""
    named = dict(model.named_buffers(remove_duplicate=False))
    weights = sum(x.nbytes for name, x in named.items() if name.startswith(("layers", "head")) and "cache" not in name)
    cache = sum(x.nbytes for name, x in named.items() if "cache" in name)
    return weights + cache * (CONTEXT + STEPS / 2) / model.capacity


def race(options):
    given, prompt = seeded(options.size), torch.randint(0, 128256, (1, CONTEXT), device="cuda")
    runs, sizes = {}, {}
    for bits in (16, 4):
        if (path := options.folder / f"llama-{options.size}-{bits}.so").exists():
            eager, name = llama_of(given, bits), f"tunespace, {bits} bits"
            runs[name] = from_a_library(path, eager, prompt, TOLERANCES[options.size])
            sizes[name] = bytes_of_a_step(eager)
    for name in options.peers:
        (model := llama_of(given, 16))(prompt)
        settings = {"coordinate_descent_tuning": True} if name == "tuned" else {}
        step, key = torch.compile(model, fullgraph=True, options=settings), f"torch.compile, {name}"
        runs[key], sizes[key] = in_a_graph(model, step), bytes_of_a_step(model)
    samples = {name: [] for name in runs}
    for name in [*runs] * ROUNDS:
        torch.cuda.synchronize()
        start = time.perf_counter()
        runs[name]()
        torch.cuda.synchronize()
        samples[name].append((time.perf_counter() - start) / STEPS)
    bandwidth = copy_bandwidth()
    for name, seconds in ((name, median(each)) for name, each in samples.items()):
        row = {"tokens_a_second": round(1 / seconds), "share_of_copy": round(sizes[name] / seconds / bandwidth, 3)}
        print(json.dumps({"card": torch.cuda.get_device_name(), "size": options.size, "contender": name, **row}))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=("build", "race"))
    parser.add_argument("--size", choices=SIZES, default="1b")
    parser.add_argument("--bits", type=int, choices=(16, 4), default=16)
    parser.add_argument("--time", default="2m")
    parser.add_argument("--lengths", default=f"1..{CONTEXT}", help="of the prompts that prefill is tuned for")
    parser.add_argument("--jobs", type=int)
    parser.add_argument("--peers", nargs="*", choices=("default", "tuned"), default=["default", "tuned"])
    parser.add_argument("--folder", type=Path, default=Path("llm"), help="for the stores and the libraries")
    options = parser.parse_args()
    options.folder.mkdir(exist_ok=True)
    with torch.no_grad():
        {"build": build, "race": race}[options.step](options)


if __name__ == "__main__":
    main()
