"""Greedy generation with an exported Llama."""

from collections.abc import Iterator, Sequence

import numpy as np

from tunespace import LoadedModel


def generate(model: LoadedModel, prompt: Sequence[int], count: int, longest: int) -> Iterator[int]:
    """Yield `count` tokens that follow the prompt. `longest` is the most tokens that `prefill` takes at once."""
    capacity = model.state["layers.0.cache"].shape[2]
    if not prompt or len(prompt) + count > capacity:
        raise ValueError(f"the prompt needs from 1 to {capacity - count} tokens, and has {len(prompt)}")
    model.reset()
    for start in range(0, len(prompt), longest):
        part = np.array([prompt[start : start + longest]])
        token, _ = model["prefill" if part.size > 1 else "decode"](part)
    for remaining in reversed(range(count)):
        yield token.item()
        if remaining:
            token, _ = model["decode"](token)
