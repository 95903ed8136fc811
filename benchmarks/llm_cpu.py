"""Greedy generation on the CPU by a library of `examples.llm`, beside transformers on the same published weights.

python -m examples.llm build HuggingFaceTB/SmolLM2-135M smol.so --context 128; python -m benchmarks.llm_cpu smol.so
"""

import argparse
import json
import time
from pathlib import Path
from statistics import median

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tunespace as ts
from examples.llm.generation import generate

PROMPT, TOKENS, ROUNDS = "The history of the printing press begins", 64, 5


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", type=Path)
    library = parser.parse_args().library
    notes, ours = json.loads(library.with_suffix(".json").read_text()), ts.load(library)
    prompt = AutoTokenizer.from_pretrained(notes["model"]).encode(PROMPT)

    def peer(dtype, **options):
        model = AutoModelForCausalLM.from_pretrained(notes["model"], dtype=dtype)
        options |= {"do_sample": False, "max_new_tokens": TOKENS, "eos_token_id": None, "pad_token_id": 0}
        return lambda: model.generate(torch.tensor([prompt]), **options)[0, len(prompt) :].tolist()

    contenders = {
        "tunespace": lambda: list(generate(ours, prompt, TOKENS, notes["longest"])),
        "transformers, float32": peer(torch.float32),
        "transformers, float32, static cache": peer(torch.float32, cache_implementation="static"),
        "transformers, bfloat16": peer(torch.bfloat16),
    }
    samples, tokens = {name: [] for name in contenders}, {}
    for name in [*contenders] * ROUNDS:
        time.sleep(0.5)  # the last contender's threads spin for a while before they sleep
        start = time.perf_counter()
        tokens[name] = contenders[name]()
        samples[name].append(time.perf_counter() - start)
    for name, seconds in samples.items():
        same = tokens[name] == tokens["transformers, float32"]
        print(
            json.dumps({"contender": name, "tokens_a_second": round(TOKENS / median(seconds), 1), "same_tokens": same})
        )


if __name__ == "__main__":
    main()
