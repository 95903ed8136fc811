"""Models of one MultiHeadAttention or GroupQueryAttention node. Each builder returns a model and its inputs by name."""

import zlib

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

INPUTS = {
    "MultiHeadAttention": (
        *("query", "key", "value", "bias", "key_padding_mask", "attention_bias", "past_key", "past_value"),
        *("past_sequence_length", "cache_indirection"),
    ),
    "GroupQueryAttention": (
        *("query", "key", "value", "past_key", "past_value", "seqlens_k", "total_sequence_length", "cos_cache"),
        *("sin_cache", "position_ids", "attention_bias", "head_sink", "k_scale", "v_scale", "q_norm_weight"),
        *("k_norm_weight", "query_seqlens"),
    ),
}
OUTPUTS = ("output", "present_key", "present_value")
ROTARY_POSITIONS = 16  # the least number of rows in a table of cosines or sines


def by_onnxruntime(model, inputs):
    return onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"]).run(None, inputs)


def multi_head_attention(
    batch=2,
    tokens=3,
    keys=None,
    *,
    heads=2,
    size=8,
    value_size=None,
    past=None,
    layout="separate",
    bias=False,
    attention_bias=None,
    dtype="float32",
    symbolic=False,
    inputs=None,
    outputs=None,
    **attributes,
):
    """`keys` counts the new keys, and `past` those of the cache. `inputs` adds arrays, such as a `key_padding_mask`.

    The layouts are `separate`, `heads` (a key and a value of four axes), `packed kv` and `packed qkv`. They all hold
    the same numbers. `attention_bias` is the first two extents of that input.
    """
    key_axis = "tokens" if keys is None else "keys"
    keys, value_size = keys or tokens, value_size or size
    shapes = {"query": (tokens, heads, size), "key": (keys, heads, size), "value": (keys, heads, value_size)}
    parts = {name: _normal(name, dtype, batch, *shape) for name, shape in shapes.items()}
    arrays = {name: part.reshape(*part.shape[:2], -1) for name, part in parts.items()}
    axes = {"query": ("batch", "tokens"), "key": ("batch", key_axis), "value": ("batch", key_axis)}
    if layout == "heads":
        arrays |= {name: parts[name].swapaxes(1, 2).copy() for name in ("key", "value")}
        axes |= dict.fromkeys(("key", "value"), ("batch", None, key_axis))
    elif layout == "packed kv":
        arrays = {"query": arrays["query"], "key": np.stack([parts["key"], parts["value"]], 3)}
    elif layout == "packed qkv":
        arrays = {"query": np.stack(list(parts.values()), 3)}
    if bias:
        arrays["bias"] = _normal("bias", dtype, heads * (2 * size + value_size))
    if attention_bias:
        arrays["attention_bias"] = _normal("attention_bias", dtype, *attention_bias, tokens, keys + (past or 0))
    if past is not None:
        arrays["past_key"] = _normal("past_key", dtype, batch, heads, past, size)
        arrays["past_value"] = _normal("past_value", dtype, batch, heads, past, value_size)
    arrays |= inputs or {}
    mask_axes = [("batch",), ("batch", "total"), ("batch", "tokens", "total")]
    axes["key_padding_mask"] = mask_axes[np.ndim(arrays.get("key_padding_mask")) - 1]
    axes |= _usual_axes(attention_bias)
    outputs = outputs or OUTPUTS[: 1 if past is None else 3]
    node = _node("MultiHeadAttention", arrays, outputs, num_heads=heads, **attributes)
    return _model([node], arrays, axes if symbolic else {}, dict.fromkeys(filter(None, outputs))), arrays


def group_query_attention(
    lengths=(3, 3),
    tokens=3,
    *,
    heads=4,
    key_heads=2,
    size=16,
    past=None,
    total=None,
    total_from="input",
    states_present=True,
    packed=False,
    rotary=0,
    attention_bias=None,
    dtype="float32",
    symbolic=False,
    inputs=None,
    outputs=OUTPUTS,
    **attributes,
):
    """`lengths` counts the valid keys of each batch entry, the new ones included. `past` is the past cache's capacity.

    `total` is total_sequence_length, by default the greatest length. It comes from an `input`, from a `constant`, or
    from the `shape` of an input `attention_mask`. With `states_present`, the model states how long the present cache
    is. `rotary` is the number of elements of each head that are rotated. The rest is as in `multi_head_attention`.
    """
    batch, total = len(lengths), max(lengths) if total is None else total
    widths = {"query": heads * size, "key": key_heads * size, "value": key_heads * size}
    arrays = {name: _normal(name, dtype, batch, tokens, width) for name, width in widths.items()}
    if packed:
        arrays = {"query": np.concatenate(list(arrays.values()), 2)}
    if past is not None:
        arrays |= {name: _normal(name, dtype, batch, key_heads, past, size) for name in ("past_key", "past_value")}
    arrays |= {"seqlens_k": np.int32(lengths) - 1, "total_sequence_length": np.array(total, "int32")}
    if attention_bias:
        arrays["attention_bias"] = _normal("attention_bias", dtype, *attention_bias, tokens, total)
    arrays |= inputs or {}
    constants, nodes = {}, []
    if rotary:
        angles = np.outer(np.arange(max(ROTARY_POSITIONS, total, past or 0)), 0.7 ** np.arange(rotary // 2))
        constants = {"cos_cache": np.cos(angles).astype(dtype), "sin_cache": np.sin(angles).astype(dtype)}
        attributes["do_rotary"] = 1
    node = _node(
        "GroupQueryAttention", arrays | constants, outputs, num_heads=heads, kv_num_heads=key_heads, **attributes
    )
    if total_from == "constant":
        constants["total_sequence_length"] = arrays.pop("total_sequence_length")
    elif total_from == "shape":
        del arrays["total_sequence_length"]
        arrays["attention_mask"] = np.int64(np.arange(total) < np.array(lengths)[:, None])
        nodes = [
            helper.make_node("Shape", ["attention_mask"], ["mask_width"], start=1),
            helper.make_node("Cast", ["mask_width"], ["total_sequence_length"], to=helper.TensorProto.INT32),
        ]
    axes = dict.fromkeys(("query", "key", "value", "position_ids"), ("batch", "tokens")) | _usual_axes(attention_bias)
    axes |= {"seqlens_k": ("batch",), "attention_mask": ("batch", "total")}
    capacity = max(total, past or 0)
    if symbolic:
        capacity = "past" if capacity == past else "total"
    present = [None, key_heads, capacity, size] if states_present else None
    stated = {name: present if name in OUTPUTS[1:] else None for name in outputs if name}
    return _model([*nodes, node], arrays, axes if symbolic else {}, stated, constants), arrays


def _normal(name, dtype, *shape):
    return np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape).astype(dtype)


def _usual_axes(attention_bias):
    """The symbolic dimensions of the inputs that both operators have."""
    bias_batch = "batch" if attention_bias and attention_bias[0] > 1 else None
    cache = ("batch", None, "past")
    return {"past_key": cache, "past_value": cache, "attention_bias": (bias_batch, None, "tokens", "total")}


def _node(operator, given, outputs, **attributes):
    names = [name if name in given else "" for name in INPUTS[operator]]
    while not names[-1]:
        names.pop()
    return helper.make_node(operator, names, outputs, "attention", domain="com.microsoft", **attributes)


def _model(nodes, arrays, axes, outputs, constants=None):
    """`axes` names the first dimensions of some inputs, and `outputs` has each output's stated shape or None."""

    def declared(name, array):
        names = dict(enumerate(axes.get(name, ())))
        shape = [names.get(axis) or size for axis, size in enumerate(array.shape)]
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), shape)

    code = helper.np_dtype_to_tensor_dtype(arrays["query"].dtype)
    graph = helper.make_graph(
        nodes,
        "attention",
        [declared(name, array) for name, array in arrays.items()],
        [helper.make_tensor_value_info(name, code, shape) for name, shape in outputs.items()],
        [numpy_helper.from_array(array, name) for name, array in (constants or {}).items()],
    )
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, ir_version=10, opset_imports=opsets)
