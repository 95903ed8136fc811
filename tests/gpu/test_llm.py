"""The two commands of the example that generates text, on the GPU."""

import subprocess
import sys
from pathlib import Path

from tests.conftest import require_torch

torch = require_torch()

from tokenizers import Tokenizer, models, pre_tokenizers  # noqa: E402
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast  # noqa: E402

WORDS = 512


def example(*arguments):
    command = [sys.executable, "-m", "examples.llm", *map(str, arguments)]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout


def saved_llama(folder):
    """A seeded model, with a tokenizer whose words are their own numbers."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(vocab_size=WORDS, num_hidden_layers=2, initializer_range=0.1, eos_token_id=None, **sizes)
    (model := AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()).save_pretrained(folder)
    tokenizer = Tokenizer(models.WordLevel({str(number): number for number in range(WORDS)}, "0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return model.float()


def test_each_generated_token_is_the_likeliest_for_transformers(gpu, db, tmp_path):
    model, library = saved_llama(tmp_path / "llama"), tmp_path / "llama.so"
    example("build", tmp_path / "llama", library, "--target=cuda", "--context=64", "--time=10s", "--db", db)
    prompt = torch.randint(0, WORDS, (37,)).tolist()
    text = " ".join(map(str, prompt)) + " "
    tokens = torch.tensor(list(map(int, example("generate", library, text, "--tokens=20").split())))
    assert len(tokens) == len(prompt) + 20
    logits = model(tokens[None, :-1]).logits[0, -20:]
    # Rounding to bfloat16 may decide between tokens that are about as likely.
    assert (logits.amax(1) - logits.gather(1, tokens[-20:, None])[:, 0]).max() < 0.1 * logits.std()
