"""From a model of Hugging Face's to the example's own."""

from typing import Any

import torch

from examples.llm.llama import Dense, Layer, Llama, Norm, Shape

FAMILIES = ("llama", "mistral", "qwen2")


def converted(given: Any, bits: int, capacity: int, dtype: torch.dtype) -> Llama:
    """`given` is a causal language model. `dtype` is the type to compute in, which may be wider than its weights'."""
    config, body = given.config, given.base_model
    if config.model_type not in FAMILIES or config.hidden_act != "silu":
        raise ValueError(f"the model is a {config.model_type}; this example knows {', '.join(FAMILIES)}, with silu")
    if capacity > (limit := min(config.max_position_embeddings, getattr(config, "sliding_window", None) or capacity)):
        raise ValueError(f"the model attends to at most {limit} tokens; ask for a smaller context")

    def dense(*parts: torch.nn.Linear) -> Dense:
        def joined(name: str) -> torch.Tensor:
            tensors = [getattr(part, name).detach() for part in parts]
            return tensors[0] if len(tensors) == 1 else torch.cat(tensors)

        return Dense(joined("weight"), None if parts[0].bias is None else joined("bias"), bits)

    def norm(part: torch.nn.Module) -> Norm:
        return Norm(part.weight.detach(), config.rms_norm_eps)

    def layer(part: torch.nn.Module) -> Layer:
        attention, feed = part.self_attn, part.mlp
        sizes = config.num_attention_heads, config.num_key_value_heads, attention.head_dim
        return Layer(
            Shape(*sizes, capacity),
            cos,
            attention_norm=norm(part.input_layernorm),
            qkv=dense(attention.q_proj, attention.k_proj, attention.v_proj),
            out=dense(attention.o_proj),
            feed_norm=norm(part.post_attention_layernorm),
            gate_up=dense(feed.gate_proj, feed.up_proj),
            down=dense(feed.down_proj),
        )

    embedding = body.embed_tokens.weight.detach()
    positions = torch.arange(capacity, device=embedding.device)[None]
    cos, sin = (table[0] for table in body.rotary_emb(embedding[:1].to(dtype), positions))
    return Llama(embedding, list(map(layer, body.layers)), norm(body.norm), dense(given.lm_head), cos, sin)
