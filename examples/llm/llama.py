"""A Llama in plain PyTorch, with a key-value cache that it updates in place."""

from dataclasses import dataclass
from math import gcd

import torch
from torch import Tensor, nn
from torch.nn import functional

LARGEST_GROUP = 128
"""How many 4-bit weights share a scale, where a matrix's depth allows."""


@dataclass(frozen=True)
class Shape:
    heads: int
    key_heads: int
    head_size: int
    capacity: int
    """The most tokens that the cache holds."""


class Dense(nn.Module):
    """A linear layer. With `bits=4` it rounds its weights to the nearest of 15 levels in each group."""

    def __init__(self, weight: Tensor, bias: Tensor | None, bits: int) -> None:
        super().__init__()
        self.bits = bits
        self.register_buffer("bias", bias)
        if bits != 4:
            self.register_buffer("weight", weight)
            return
        groups = weight.unflatten(1, (-1, gcd(weight.shape[1], LARGEST_GROUP))).float()
        scales = (groups.abs().amax(2, keepdim=True).clamp(min=1e-5) / 7).to(weight.dtype)
        codes = (groups / scales).round_().clamp_(-8, 7).add_(8).to(torch.uint8).flatten(1)
        self.register_buffer("codes", codes[:, 0::2] | codes[:, 1::2] << 4)
        self.register_buffer("scales", scales)

    def matrix(self, dtype: torch.dtype) -> Tensor:
        """The weights. tunespace recognises this decoding, and does it inside the product."""
        if self.bits != 4:
            return self.weight.to(dtype)
        codes = torch.stack([self.codes & 15, self.codes >> 4], -1).reshape(*self.scales.shape[:2], -1)
        return ((codes.to(dtype) - 8) * self.scales.to(dtype)).flatten(1)

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.matrix(x.dtype), None if self.bias is None else self.bias.to(x.dtype))


class Norm(nn.Module):
    def __init__(self, gain: Tensor, epsilon: float) -> None:
        super().__init__()
        self.epsilon = epsilon
        self.register_buffer("gain", gain)

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        return self.gain.to(x.dtype) * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + self.epsilon)).to(
            x.dtype
        )


def rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


class Layer(nn.Module):
    """`qkv` has the rows of the queries, keys and values, and `gate_up` those of the gate and of the up projection."""

    def __init__(self, shape: Shape, like: Tensor, **parts: nn.Module) -> None:
        super().__init__()
        self.shape = shape
        for name in ("attention_norm", "qkv", "out", "feed_norm", "gate_up", "down"):
            self.add_module(name, parts[name])
        # The keys' heads and then the values', so that one kernel writes both.
        self.register_buffer("cache", like.new_zeros(1, 2 * shape.key_heads, shape.capacity, shape.head_size))

    def forward(self, x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, is_seen: Tensor) -> Tensor:
        shape = self.shape
        heads = self.qkv(self.attention_norm(x)).unflatten(-1, (-1, shape.head_size)).transpose(1, 2)
        queries, keys, values = heads.split([shape.heads, shape.key_heads, shape.key_heads], 1)
        self.cache.index_copy_(2, positions, torch.cat([rotated(keys, cos, sin), values], 1))
        mixed = functional.scaled_dot_product_attention(
            rotated(queries, cos, sin), *self.cache.chunk(2, 1), attn_mask=is_seen, enable_gqa=True
        )
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        gate, up = self.gate_up(self.feed_norm(x)).chunk(2, -1)
        return x + self.down(functional.silu(gate) * up)


class Llama(nn.Module):
    """Takes the next tokens of one sequence. Returns the likeliest token after them, and the logits that it came from.

    `cos` and `sin` have a row for each position, and their type is the one that the model computes in.
    """

    def __init__(
        self, embedding: Tensor, layers: list[Layer], norm: Norm, head: Dense, cos: Tensor, sin: Tensor
    ) -> None:
        super().__init__()
        self.layers, self.norm, self.head = nn.ModuleList(layers), norm, head
        position = torch.zeros((), dtype=torch.int64, device=cos.device)
        for name, tensor in {"embedding": embedding, "cos": cos, "sin": sin, "position": position}.items():
            self.register_buffer(name, tensor)

    @property
    def capacity(self) -> int:
        return len(self.cos)

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        positions = self.position + torch.arange(tokens.shape[1], device=tokens.device)
        is_seen = torch.arange(self.capacity, device=tokens.device) <= positions[:, None]
        x = functional.embedding(tokens, self.embedding).to(self.cos.dtype)
        cos, sin = (functional.embedding(positions, table) for table in (self.cos, self.sin))
        for layer in self.layers:
            x = layer(x, positions, cos, sin, is_seen)
        self.position.add_(tokens.shape[1])
        logits = self.head(self.norm(x[:, -1:]))
        return logits.argmax(-1), logits


def entry_points(model: Llama, longest: int) -> dict[str, torch.export.ExportedProgram]:
    """The two programs: `decode` takes one token, and `prefill` from two to `longest`."""
    one, several = (torch.ones(1, count, dtype=torch.int64, device=model.cos.device) for count in (1, min(5, longest)))
    length = {"tokens": {1: torch.export.Dim("length", min=2, max=longest)}}
    return {
        "decode": torch.export.export(model, (one,)),
        "prefill": torch.export.export(model, (several,), dynamic_shapes=length),
    }
