"""The cache of keys and values in ONNX Runtime's GroupQueryAttention, where each batch entry has its own length."""

from __future__ import annotations

from dataclasses import dataclass

from tunespace.kit import ops
from tunespace.kit.ops import Size, Value

_TOKENS = 2  # the axis, in a tensor of the shape (batch, heads, tokens, head size)


@dataclass(frozen=True)
class CacheStep:
    """Where the new tokens of one run go in the cache. Its values broadcast against a cache and against the scores."""

    tokens: Size
    """The number of new tokens."""
    capacity: Size
    """The number of slots in the present cache."""
    is_prompt: Value
    """Whether the new tokens are the first. A prompt may be padded at its end, and so be longer than `lengths`."""
    starts: Value
    """The slot of each batch entry's first new token."""
    lengths: Value
    """The number of valid keys of each batch entry, the new ones included."""

    @staticmethod
    def of(seqlens_k: Value, total: Value, tokens: Size, past_capacity: Size, capacity: Size) -> CacheStep:
        """The step that a node's `seqlens_k` and `total_sequence_length` describe.

        A GPU skips the checks of those two inputs, since it would have to wait for them. The kernels stay safe.
        """
        total = ops.cast(total, "int64")
        ops.require_within(total, 1, capacity, "total_sequence_length does not fit the cache", is_optional=True)
        message = "the present cache must be as long as the greater of total_sequence_length and the past cache"
        ops.require_within(ops.maximum(total, past_capacity), capacity, capacity, message, is_optional=True)
        ops.require_within(seqlens_k, 0, capacity - 1, "seqlens_k is outside the cache", is_optional=True)

        lengths = ops.cast(ops.reshape(seqlens_k, (seqlens_k.count, 1, 1, 1)), "int64") + 1
        is_prompt = ops.constant(True) if past_capacity == 0 else ops.equal(total, tokens)
        if _always(is_prompt):
            return CacheStep(tokens, capacity, is_prompt, ops.constant(0), lengths)
        starts = ops.where(is_prompt, 0, lengths - tokens)
        message = "seqlens_k puts the new tokens before the past cache, or leaves a gap after it"
        ops.require_within(starts, 0, past_capacity, message, is_optional=True)
        return CacheStep(tokens, capacity, is_prompt, starts, lengths)

    @property
    def positions(self) -> Value:
        """The slot of each new token."""
        rows = ops.iota(self.tokens, _TOKENS, 4)
        return rows if _always(self.is_prompt) else self.starts + rows

    def updated(self, past: Value | None, new: Value) -> Value:
        """The present cache, which holds the past tokens, then the new ones, and then zeros.

        ONNX Runtime writes those zeros too. They keep a NaN in an unused slot out of the attention's sums.
        """
        if past is None or _always(self.is_prompt):
            return self.to_capacity(new, _TOKENS)
        batch, heads, _, size = new.shape
        rows = ops.iota(self.capacity, _TOKENS, 4) - self.starts
        if self.tokens != 1:  # a single token broadcasts to its slot
            new = ops.gather(new, [ops.iota(batch, 0, 4), ops.iota(heads, 1, 4), rows, ops.iota(size, 3, 4)])
        return ops.where(rows < 0, self.to_capacity(past, _TOKENS), ops.where(rows < self.tokens, new, 0))

    def to_capacity(self, x: Value, axis: int) -> Value:
        """Extend an axis with zeros until it has an element for each slot."""
        return ops.pad(x, [axis], [0], [self.capacity - x.shape[axis]])


def _always(condition: Value) -> bool:
    """Whether a condition of one element is known to hold before the model runs."""
    return (contents := ops.known(condition)) is not None and bool(contents.item())
