"""The two commands: `build` tunes and exports a model, and `generate` continues a text with it."""

import argparse
import json
import sys
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tunespace as ts
from examples.llm.checkpoints import converted
from examples.llm.generation import generate
from examples.llm.llama import entry_points

LONGEST_PREFILL = 1024  # a longer prompt goes in parts


def build(options: argparse.Namespace) -> None:
    space = ts.resolve(options.target)
    dtype = torch.float32 if space.target.is_cpu else torch.bfloat16
    given = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16)
    longest = min(options.context, LONGEST_PREFILL)
    programs = entry_points(converted(given, options.bits, options.context, dtype), longest)
    settings = {"dims": {"tokens.1": f"1..{longest}"}, "db": options.db}
    ts.tune_model(programs, space, time=options.time, **settings)
    done = ts.export(programs, options.library, space, weights_beside=True, **settings)
    stops = given.generation_config.eos_token_id
    notes = {"model": options.model, "longest": longest, "stops": stops if isinstance(stops, list) else [stops]}
    options.library.with_suffix(".json").write_text(json.dumps(notes))
    print(f"Wrote {done.path}, which {done.check}." if done.check.is_checked else f"Wrote {done.path}, {done.check}.")


def continue_text(options: argparse.Namespace) -> None:
    model, notes = ts.load(options.library), json.loads(options.library.with_suffix(".json").read_text())
    tokenizer, tokens, times = AutoTokenizer.from_pretrained(notes["model"]), [], []
    for token in generate(model, tokenizer.encode(options.prompt), options.tokens, notes["longest"]):
        times.append(time.perf_counter())
        if token in notes["stops"]:
            break
        tokens.append(token)
    print(options.prompt + tokenizer.decode(tokens))
    if len(times) > 1:
        print(f"{(len(times) - 1) / (times[-1] - times[0]):.1f} tokens a second", file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.llm", description=__doc__)
    commands = parser.add_subparsers(required=True)
    building = commands.add_parser("build", help="tune and export a model")
    building.add_argument("model", help="its name at Hugging Face, or a folder")
    building.add_argument("library", type=Path, help="the file to write, such as model.so")
    building.add_argument("--bits", type=int, choices=(16, 4), default=16, help="of a weight")
    building.add_argument("--target", default="host", help="such as host or cuda")
    building.add_argument("--context", type=int, default=2048, help="the most tokens that the cache holds")
    building.add_argument("--time", default="4m", help="how long to tune")
    building.add_argument("--db", default="tunespace.db", help="the store of records")
    building.set_defaults(run=build)
    generating = commands.add_parser("generate", help="continue a text")
    generating.add_argument("library", type=Path)
    generating.add_argument("prompt")
    generating.add_argument("--tokens", type=int, default=64, help="the most to generate")
    generating.set_defaults(run=continue_text)
    options = parser.parse_args()
    try:
        options.run(options)
    except (ts.TunespaceError, ValueError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
