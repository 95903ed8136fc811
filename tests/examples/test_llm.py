import pytest

import tunespace as ts
from tests.conftest import require_torch

torch = require_torch()

from transformers import AutoModelForCausalLM, GPT2Config, LlamaConfig, Qwen2Config  # noqa: E402

from examples.llm.checkpoints import converted  # noqa: E402
from examples.llm.generation import generate  # noqa: E402
from examples.llm.llama import entry_points  # noqa: E402

SIZES = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.3, "eos_token_id": None}
PROMPT = [5, 17, 60, 3, 88, 41, 9]


def seeded(config):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config).eval()


@pytest.mark.parametrize("config", [LlamaConfig, Qwen2Config])
def test_the_example_computes_what_transformers_does(config):
    given, tokens = seeded(config(**SIZES)), torch.tensor([PROMPT])
    model = converted(given, 16, 32, torch.float32)
    with torch.no_grad():
        model(tokens[:, :-1])
        torch.testing.assert_close(model(tokens[:, -1:])[1], given(tokens).logits[:, -1:], atol=1e-4, rtol=1e-4)


def test_another_family_is_refused():
    with pytest.raises(ValueError, match="the model is a gpt2"):
        converted(seeded(GPT2Config(n_embd=8, n_layer=1, n_head=1, vocab_size=8)), 16, 32, torch.float32)


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("bits", [16, 4])
def test_an_exported_llama_generates_the_tokens_of_eager(bits, tmp_path, db):
    model = converted(seeded(LlamaConfig(**SIZES)), bits, 32, torch.float32)
    done = ts.export(entry_points(model, 6), tmp_path / "llama.so", db=db, dims={"tokens.1": 6})
    assert done.check.is_checked
    want = [model(torch.tensor([PROMPT]))[0]]
    while len(want) < 12:
        want.append(model(want[-1])[0])
    loaded = ts.load(done.path)
    for longest in (6, 4):  # the prompt goes in parts, of which the last may be a single token
        assert list(generate(loaded, PROMPT, 12, longest)) == [token.item() for token in want]
    with pytest.raises(ValueError, match="from 1 to 2 tokens, and has 7"):
        next(generate(loaded, PROMPT, 30, 6))
