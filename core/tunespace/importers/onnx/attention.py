"""ONNX Runtime's MultiHeadAttention and GroupQueryAttention, of the domain `com.microsoft`.

Their documentation leaves much open, so the converters follow ONNX Runtime's kernels for the CPU.
Queries, keys and values that are split into heads have the shape (batch, heads, tokens, head size).
"""

from collections.abc import Sequence
from math import inf, sqrt

from tunespace.importers.onnx.cache import CacheStep
from tunespace.importers.onnx.scope import NodeContext
from tunespace.kit import ops
from tunespace.kit.ops import CannotConvert, Size, Value

CONVERTERS = converts = ops.Converters()

_PAST_KEY_INPUT, _PRESENT_KEY_OUTPUT = 3, 1  # of GroupQueryAttention


@converts("MultiHeadAttention")
def _multi_head_attention(
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    key_padding_mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    /,
    *further: Value | None,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
    node: NodeContext,
) -> list[Value]:
    _refuse_inputs(further, ["past_sequence_length", "cache_indirection"])
    _require_type_of(query, key, value, bias, attention_bias, past_key, past_value)
    if past_key is not None and (key is None or key.rank != 3):
        raise CannotConvert("a past cache is supported only beside a key and a value of three axes")
    query, key, value = _projections(query, key, value, bias, num_heads)
    tokens, new_keys = query.shape[2], key.shape[2]
    if past := _past_caches(past_key, past_value, key, value, node):
        key, value = ops.concat([past[0], key], 2), ops.concat([past[1], value], 2)
    scores_shape = (*query.shape[:3], key.shape[2])

    masks = [] if attention_bias is None else [_score_bias(attention_bias, scores_shape)]
    if key_padding_mask is not None:
        is_valid = _unpadded_keys(key_padding_mask, scores_shape)
        # Padding only lowers a score, so a row whose keys are all padding still attends to them.
        penalty = ops.constant(mask_filter_value, ops.wide_type(query.dtype))
        masks.append(is_valid if mask_filter_value == -inf else ops.where(is_valid, 0, penalty))
    is_causal = unidirectional == 1 and tokens != 1
    if is_causal:
        # With another number of keys, ONNX Runtime hides later keys from every query but the last.
        ops.require_equal(tokens, new_keys, "with unidirectional, the numbers of queries and new keys")
    if is_causal and past:
        masks.append(ops.iota(key.shape[2]) <= ops.iota(tokens, 0, 2) + past[0].shape[2])
    result = ops.attention(query, key, value, *masks, is_causal=is_causal and not past, scale=_scale(scale, query))
    return [_merged_heads(result), key, value]


def _projections(query: Value, key: Value | None, value: Value | None, bias: Value | None, heads: int) -> list[Value]:
    """MultiHeadAttention's query, key and value, from any of their layouts, with their bias and split into heads."""
    ranks = [part and part.rank for part in (query, key, value)]
    if key is not None and value is not None and ranks in ([3, 3, 3], [3, 4, 4]):
        parts = [query, key, value]
        if bias is not None:
            widths = [query.shape[2], query.shape[2], value.shape[2] if value.rank == 3 else heads * value.shape[3]]
            biases = ops.split(_shaped(bias, "bias", [sum(widths)]), 0, widths)
            # A key and a value that come in heads are an earlier run's cache, and have had their bias.
            parts = [part + added if part.rank == 3 else part for part, added in zip(parts, biases, strict=True)]
        parts = [_split_heads(part, heads) if part.rank == 3 else part for part in parts]
    elif ranks not in ([5, None, None], [3, 5, None]):
        raise CannotConvert("its query, key and value are in none of the operator's layouts", "correct the model")
    elif bias is not None:
        raise CannotConvert("a bias beside packed inputs is not supported", "add the bias before the node")
    elif key is None:
        parts = _unpacked(query, "the packed query", heads, 3)
    else:
        parts = [_split_heads(query, heads), *_unpacked(key, "the packed key", heads, 2)]
    query, key, value = parts
    batch, _, _, size = query.shape
    key = _shaped(key, "key", [batch, heads, None, size])
    return [query, key, _shaped(value, "value", [batch, heads, key.shape[2], None])]


def _unpacked(packed: Value, name: str, heads: int, count: int) -> list[Value]:
    packed = _shaped(packed, name, [None, None, heads, count, None])
    return [ops.swap_axes(ops.select(packed, 3, part), 1, 2) for part in range(count)]


def _unpadded_keys(mask: Value, scores_shape: Sequence[Size]) -> Value:
    """Which keys are no padding. The mask has a length for each batch entry, or a positive number for each such key."""
    batch, _, tokens, keys = scores_shape
    if mask.rank == 1:
        if mask.shape[0] == 3 * batch + 2:
            raise CannotConvert("a key_padding_mask with start offsets is not supported", "give only the lengths")
        lengths = ops.cast(_shaped(mask, "key_padding_mask", [batch]), "int64")
        return ops.iota(keys) < ops.along(lengths, 0, 4)
    if mask.rank == 2:
        return ops.unsqueeze(_shaped(mask, "key_padding_mask", [batch, keys]), 1, 2) > 0
    return ops.unsqueeze(_shaped(mask, "key_padding_mask", [batch, tokens, keys]), 1) > 0


@converts("GroupQueryAttention")
def _group_query_attention(
    query: Value,
    key: Value | None,
    value: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    seqlens_k: Value,
    total_sequence_length: Value,
    cos_cache: Value | None = None,
    sin_cache: Value | None = None,
    position_ids: Value | None = None,
    attention_bias: Value | None = None,
    head_sink: Value | None = None,
    /,
    *further: Value | None,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    local_window_size: int = -1,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    smooth_softmax: int = 0,
    softcap: float = 0.0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    qk_norm_epsilon: float = 1e-6,  # has no effect without the weights of the norms, which are refused
    qk_output: int = 0,
    sliding_window_cache: int = 0,
    node: NodeContext,
) -> list[Value]:
    if kv_cache_bit_width or (k_quant_type, v_quant_type) != ("NONE", "NONE"):
        raise CannotConvert("a quantised cache is not supported", "export the model with a cache of floats")
    if sliding_window_cache:
        raise CannotConvert("sliding_window_cache is not supported", "export the model with a cache of full length")
    if qk_output:
        raise CannotConvert("qk_output is not supported", "remove the output of the scores")
    if causal != 1 and (causal, local_window_size) != (0, -1):
        raise CannotConvert("causal must be 1, or else 0 without a local_window_size", "correct the model")
    _refuse_inputs(further, ["k_scale", "v_scale", "q_norm_weight", "k_norm_weight", "query_seqlens"])
    _require_type_of(query, key, value, past_key, past_value, cos_cache, sin_cache, attention_bias, head_sink)

    query, key, value = _grouped_projections(query, key, value, num_heads, kv_num_heads)
    batch, _, tokens, _ = query.shape
    past_key, past_value = _past_caches(past_key, past_value, key, value, node) or (None, None)
    total = ops.reshape(total_sequence_length, ())
    past_capacity = 0 if past_key is None else past_key.shape[2]
    capacity = tokens if past_capacity == 0 else _capacity(total, past_capacity, attention_bias, node)
    step = CacheStep.of(ops.reshape(seqlens_k, [batch]), total, tokens, past_capacity, capacity)
    if do_rotary == 1:
        cos, sin = _rotations(cos_cache, sin_cache, position_ids, batch, step)
        query, key = (_rotated(part, cos, sin, is_interleaved=rotary_interleaved == 1) for part in (query, key))
    key, value = step.updated(past_key, key), step.updated(past_value, value)

    biases = []
    if attention_bias is not None:
        bias = _score_bias(attention_bias, [batch, num_heads, tokens, None])
        width, message = bias.shape[3], "attention_bias must have total_sequence_length columns, and cover seqlens_k"
        ops.require_within(total, width, width, message, is_optional=True)
        ops.require_within(seqlens_k, 0, width - 1, message, is_optional=True)
        biases.append(step.to_capacity(bias, 3))
    slots = ops.iota(capacity)
    is_seen = slots < step.lengths
    if causal:
        is_seen = is_seen & (slots <= step.positions)
    if local_window_size >= 0:
        is_seen = is_seen & (slots > step.positions - local_window_size)
    if head_sink is None and smooth_softmax == 1:
        head_sink = ops.full([num_heads], 0, query.dtype)
    if softcap > 0 or head_sink is not None:
        result = _capped_attention(query, key, value, biases, is_seen, _scale(scale, query), softcap, head_sink)
    else:
        result = ops.attention(query, key, value, *biases, is_seen, is_causal=False, scale=_scale(scale, query))
    return [_merged_heads(result), key, value]


def _grouped_projections(
    query: Value, key: Value | None, value: Value | None, heads: int, key_heads: int
) -> list[Value]:
    """GroupQueryAttention's query, key and value, split into heads. The query may hold all three, side by side."""
    if heads % key_heads:
        raise CannotConvert(f"{heads} heads cannot share {key_heads} heads of keys evenly", "correct the model")
    query = _shaped(query, "query", [None, None, None])
    if key is None and value is None:
        return ops.split(_split_heads(query, heads + 2 * key_heads), 1, [heads, key_heads, key_heads])
    if key is None or value is None:
        raise CannotConvert("it has only one of key and value", "correct the model")
    query = _split_heads(query, heads)
    batch, _, tokens, size = query.shape
    key, value = (_shaped(part, "key and value", [batch, tokens, key_heads * size]) for part in (key, value))
    return [query, _split_heads(key, key_heads), _split_heads(value, key_heads)]


def _capacity(total: Value, past_capacity: Size, attention_bias: Value | None, node: NodeContext) -> Size:
    """The length of the present cache, which is the greater of `total` and the length of the past cache.

    Kernels whose sizes are read from the data cannot be tuned, so whatever else tells the length is preferred.
    """
    if (contents := ops.known(total)) is not None:
        return ops.greater(contents.item(), past_capacity)
    if attention_bias is not None:
        return ops.greater(attention_bias.shape[-1], past_capacity)
    stated = node.scope.stated_size(node.output_names[_PRESENT_KEY_OUTPUT], 2)
    if isinstance(stated, int):
        return stated
    if stated is not None and stated == node.scope.stated_size(node.input_names[_PAST_KEY_INPUT], 2):
        return past_capacity
    return ops.greater(ops.measured(ops.cast(total, "int64"), 1), past_capacity)


def _rotations(
    cos_cache: Value | None, sin_cache: Value | None, position_ids: Value | None, batch: Size, step: CacheStep
) -> list[Value]:
    """The cosines and the sines by which each new token is rotated."""
    if cos_cache is None or sin_cache is None:
        raise CannotConvert("do_rotary needs cos_cache and sin_cache", "correct the model")
    positions = step.positions
    if position_ids is not None:
        given = ops.reshape(_shaped(position_ids, "position_ids", [batch, step.tokens]), (batch, 1, step.tokens, 1))
        # In a prompt, ONNX Runtime reads only the very first position, and counts on from it in every batch entry.
        first = ops.narrow(ops.narrow(given, 0, 0, 1), 2, 0, 1)
        positions = ops.where(step.is_prompt, first + positions, given)
    cos_cache = _shaped(cos_cache, "cos_cache", [None, None])
    tables = cos_cache, _shaped(sin_cache, "sin_cache", [None, cos_cache.shape[1]])
    return [ops.widened(ops.take(table, ops.squeeze(positions, 3), 0, from_end=False)) for table in tables]


def _rotated(x: Value, cos: Value, sin: Value, *, is_interleaved: bool) -> Value:
    """Rotate pairs of each head's first elements. A pair is two neighbours, or has one element from either half."""
    pairs = cos.shape[3]
    turned, rest = ops.split(x, 3, [2 * pairs, x.shape[3] - 2 * pairs])
    member_axis = 4 if is_interleaved else 3
    paired = ops.reshape(ops.widened(turned), (*x.shape[:3], *((pairs, 2) if is_interleaved else (2, pairs))))
    first, second = (ops.select(paired, member_axis, member) for member in range(2))
    result = ops.stack([first * cos - second * sin, second * cos + first * sin], member_axis)
    return ops.concat([ops.cast(ops.reshape(result, turned.shape), x.dtype), rest], 3)


def _capped_attention(
    query: Value,
    key: Value,
    value: Value,
    biases: Sequence[Value],
    is_seen: Value,
    scale: float,
    softcap: float,
    sink: Value | None,
) -> Value:
    """`ops.attention` with a soft limit on the scores, or with a sink, which is a score that belongs to no key."""
    heads, keys = query.shape[1], key.shape[2]
    key, value = (ops.repeat(part, 1, heads // part.shape[1]) for part in (key, value))
    scores = ops.wide_matmul(query, ops.swap_axes(key)) * scale
    if softcap > 0:
        scores = ops.function("tanh", scores / softcap) * softcap
    for bias in biases:
        scores = scores + ops.widened(bias)
    scores = ops.where(is_seen, scores, -inf)
    if sink is not None:
        by_head = ops.along(ops.widened(_shaped(sink, "head_sink", [heads])), 1, 4)
        scores = ops.concat([scores, ops.broadcast_to(by_head, (*scores.shape[:3], 1))], 3)
    weights = ops.narrow(ops.softmax(scores, axes=(3,), zero_if_masked=True), 3, 0, keys)
    return ops.matmul(ops.cast(weights, value.dtype), value)


def _past_caches(
    past_key: Value | None, past_value: Value | None, key: Value, value: Value, node: NodeContext
) -> tuple[Value, Value] | None:
    """The past caches, which have to suit the new keys and values, or None if the node has none."""
    if past_key is None and past_value is None:
        return None
    if past_key is None or past_value is None:
        raise CannotConvert("it has only one of past_key and past_value", "correct the model")
    if node.outputs < 3 or not all(node.output_names[1:3]):
        raise CannotConvert(
            "ONNX Runtime does not read a past cache correctly unless the node also gives the present one",
            "give the node its outputs present_key and present_value",
        )
    past_key = _shaped(past_key, "past_key", [*key.shape[:2], None, key.shape[3]])
    return past_key, _shaped(past_value, "past_value", [*past_key.shape[:3], value.shape[3]])


def _score_bias(bias: Value, scores_shape: Sequence[Size | None]) -> Value:
    """The input `attention_bias`, which may broadcast along the batch and the heads, but along no other axis."""
    outer = [1 if size == 1 else wanted for size, wanted in zip(bias.shape, scores_shape[:2], strict=False)]
    return _shaped(bias, "attention_bias", [*outer, *scores_shape[len(outer) :]])


def _scale(given: float, query: Value) -> float:
    return given or 1 / sqrt(int(query.shape[3]))


def _split_heads(x: Value, heads: int) -> Value:
    batch, tokens, width = x.shape
    if int(width) % heads:
        raise CannotConvert(f"a width of {width} does not divide into {heads} heads", "correct the model")
    return ops.swap_axes(ops.reshape(x, (batch, tokens, heads, width // heads)), 1, 2)


def _merged_heads(x: Value) -> Value:
    batch, heads, tokens, size = x.shape
    return ops.reshape(ops.swap_axes(x, 1, 2), (batch, tokens, heads * size))


def _shaped(x: Value, name: str, shape: Sequence[Size | None]) -> Value:
    """Require an input to have a shape, in which None is any extent. Broadcasting would hide a wrong shape."""
    if x.rank != len(shape):
        raise CannotConvert(f"{name} has {x.rank} axes, and needs {len(shape)}", "correct the model")
    sizes = [size if wanted is None else wanted for size, wanted in zip(x.shape, shape, strict=True)]
    for axis, (size, wanted) in enumerate(zip(x.shape, sizes, strict=True)):
        ops.require_equal(size, wanted, f"in axis {axis} of {name}, the sizes")
    return ops.reshape(x, sizes)


def _require_type_of(query: Value, *others: Value | None) -> None:
    for other in others:
        if other is not None and other.dtype != query.dtype:
            raise CannotConvert(f"it has an input of {other.dtype} beside a query of {query.dtype}", "use one type")


def _refuse_inputs(inputs: Sequence[Value | None], names: Sequence[str]) -> None:
    """Refuse any of a node's last inputs, of which `names` are those that ONNX Runtime is known to have."""
    for position, given in enumerate(inputs):
        if given is not None:
            which = f"the input {names[position]}" if position < len(names) else f"an input after {names[-1]}"
            raise CannotConvert(f"{which} is not supported")
