"""The ways in which models write attention. Each form gives a model in a type, its inputs, and its own result."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx.reference
import torch
import torch.nn.functional as F

import tunespace as ts
from tests.support import onnx_attention
from tests.support.models import parsed

BATCH, HEADS, LENGTH, SIZE = 2, 4, 40, 16


@dataclass(frozen=True)
class Form:
    make: Callable
    keys_of_first_row: int = LENGTH
    """How many keys the kernel knows, before it runs, that the first query can see."""
    other_tasks: int = 0
    """The most kernels besides attention. They work on masks, lengths or the cache."""


class _Function(torch.nn.Module):
    def __init__(self, function, buffers):
        super().__init__()
        self.function = function
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer)

    def forward(self, *inputs):
        return self.function(*inputs, **dict(self.named_buffers()))


def in_torch(function, *extra, shapes=((BATCH, HEADS, LENGTH, SIZE),) * 3, **buffers):
    def make(dtype):
        torch.manual_seed(0)
        inputs = (*(torch.randn(shape).to(getattr(torch, dtype)) for shape in shapes), *extra)
        module = _Function(function, buffers)
        return torch.export.export(module, inputs), [x.numpy() for x in inputs], module(*inputs).numpy()

    return make


def in_onnx(attributes, *extra, rank=4):
    def make(dtype):
        shapes = [
            (BATCH, heads, LENGTH, SIZE) if rank == 4 else (BATCH, LENGTH, heads * SIZE) for heads in (HEADS, 2, 2)
        ]
        rng = np.random.default_rng(0)
        inputs = dict(zip("qkv", (rng.standard_normal(shape).astype(dtype) for shape in shapes), strict=True))
        inputs |= dict(zip("m", extra, strict=False))
        types = {name: f"{x.dtype.name.removesuffix('32')}{list(x.shape)}" for name, x in inputs.items()}
        signature = f"g ({', '.join(f'{types[name]} {name}' for name in inputs)}) => ({types['q']} y)"
        model = parsed(f"{signature} {{ y = Attention<{attributes}>({', '.join(inputs)}) }}", 23)
        return model, list(inputs.values()), onnx.reference.ReferenceEvaluator(model).run(None, inputs)[0]

    return make


def in_onnxruntime(build, *arguments, **options):
    def make(dtype):
        model, inputs = build(*arguments, dtype=dtype, **options)
        return model, list(inputs.values()), onnx_attention.by_onnxruntime(model, inputs)[0]

    return make


def merged(x):
    return x.transpose(1, 2).flatten(2)


def from_one_projection(qkv):
    q, k, v = (
        part.unflatten(2, (-1, SIZE)).transpose(1, 2) for part in qkv.split([HEADS * SIZE, 2 * SIZE, 2 * SIZE], 2)
    )
    return merged(F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True))


def with_a_stored_mask(q, k, v, triangle):
    scores = (q @ k.mT) / math.sqrt(SIZE)
    return merged(scores.masked_fill(triangle[:, :, :LENGTH, :LENGTH] == 0, -math.inf).softmax(-1) @ v)


def with_the_lowest_number(q, k, v):
    k, v = (x[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for x in (k, v))
    mask = torch.full((LENGTH, LENGTH), torch.finfo(q.dtype).min, dtype=q.dtype).triu(1)
    return (q @ k.mT * 0.25 + mask).softmax(-1, dtype=torch.float32).to(q.dtype) @ v


def with_padding(q, k, v, is_token):
    mask = (1 - is_token[:, None, None].to(q.dtype)) * -10000.0
    return (q * 0.25 @ k.mT + mask).softmax(-1) @ v


def by_bmm_with_alibi(q, k, v, slopes):
    distance = (torch.arange(LENGTH) - torch.arange(LENGTH)[:, None]).to(q.dtype)
    scores = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT).view(BATCH, HEADS, LENGTH, LENGTH) * 0.25
    scores = (scores + slopes.to(q.dtype)[:, None, None] * distance).masked_fill(
        ~torch.ones(LENGTH, LENGTH).tril().bool(), -math.inf
    )
    return merged(torch.bmm(scores.softmax(-1).flatten(0, 1), v.flatten(0, 1)).view(q.shape))


def capped_in_a_window(q, k, v):
    behind = torch.arange(LENGTH)[:, None] - torch.arange(LENGTH)
    scores = 5 * torch.tanh(torch.einsum("bhid,bhjd->bhij", q, k) / 20)
    return torch.einsum("bhij,bhjd->bhid", torch.where(behind.abs() < 7, scores, -math.inf).softmax(-1), v)


def normalised_last(q, k, v):
    scores = q @ k.mT / 4
    exp = (scores - scores.amax(-1, keepdim=True)).exp()
    return (exp @ v) / exp.sum(-1, keepdim=True)


def from_a_cache(q, cache, lengths):
    k, v = (cache[part, :, :, :LENGTH].repeat_interleave(2, 1) for part in (0, 1))
    return F.scaled_dot_product_attention(q, k, v, torch.arange(LENGTH) < lengths[:, None, None, None])


def with_transposed_keys(q, k, v):
    return (q @ k / 4).softmax(-1) @ v


_QUERY, _GROUPED = (BATCH, HEADS, LENGTH, SIZE), (BATCH, 2, LENGTH, SIZE)
_TOKENS = (torch.arange(LENGTH) < torch.tensor([[LENGTH], [23]])).long()
_PAIRS = np.random.default_rng(1).random((LENGTH, LENGTH)) < np.arange(LENGTH)[:, None] / 20  # row 0 sees no key
FORMS = {
    "one projection": Form(in_torch(from_one_projection, shapes=[(BATCH, LENGTH, 8 * SIZE)]), 1),
    "a mask tensor": Form(in_torch(F.scaled_dot_product_attention, torch.tensor(_PAIRS))),
    "a stored mask": Form(in_torch(with_a_stored_mask, triangle=torch.ones(1, 1, 64, 64).tril()), 1),
    "the lowest number": Form(in_torch(with_the_lowest_number, shapes=(_QUERY, _GROUPED, _GROUPED)), 1),
    "padding": Form(in_torch(with_padding, _TOKENS)),
    "bmm and alibi": Form(in_torch(by_bmm_with_alibi, slopes=0.5 ** torch.arange(2.0, 6)), 1),
    "a cap and a window": Form(in_torch(capped_in_a_window), 7),
    "normalised last": Form(in_torch(normalised_last)),
    "a cache": Form(
        in_torch(from_a_cache, torch.tensor([0, 29]), shapes=[(BATCH, HEADS, 1, SIZE), (2, BATCH, 2, 64, SIZE)])
    ),
    "transposed keys": Form(
        in_torch(with_transposed_keys, shapes=(_QUERY, (BATCH, HEADS, SIZE, LENGTH), _QUERY)), other_tasks=1
    ),
    "onnx": Form(in_onnx("is_causal=1, softcap=3.0, q_num_heads=4, kv_num_heads=2", rank=3), 1, other_tasks=1),
    "onnx with a mask": Form(in_onnx("scale=0.3", _PAIRS), other_tasks=1),
    "MultiHeadAttention": Form(
        in_onnxruntime(onnx_attention.multi_head_attention, 2, LENGTH, size=SIZE, unidirectional=1), 1
    ),
    "GroupQueryAttention": Form(
        in_onnxruntime(onnx_attention.group_query_attention, (17, 33), 1, past=LENGTH), other_tasks=7
    ),
}


def assert_tuned_form_is_right(name, dtype, space, folder):
    model, inputs, want = FORMS[name].make(dtype)
    (task,) = ts.list_tasks(model, space, tasks="attention*").tasks
    assert ts.tune(task.workload, space, trials=1, db=folder / "store.db").family.startswith("attention/")
    exported = ts.export(model, folder / "model.so", space, db=folder / "store.db", check=False)
    got = ts.load(exported.path)(*inputs)
    tolerance = 2e-5 if dtype == "float32" else 1e-2
    np.testing.assert_allclose(got[0] if isinstance(got, tuple | list) else got, want, atol=tolerance, rtol=tolerance)


def in_halves(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def in_pairs(x, cos, sin):
    return x * cos + torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) * sin


def in_part(x, cos, sin):
    return torch.cat([in_halves(x[..., :16], cos[..., :16], sin[..., :16]), x[..., 16:]], -1)


ROTATIONS = {"halves": in_halves, "pairs": in_pairs, "a part": in_part}


def decoding_step(rotation, dtype, rows, size=72):
    """Attention whose queries are rotated first, for a few rows of six heads that share two sets of keys."""

    def step(queries, cos, sin, k, v):
        q = ROTATIONS[rotation](queries.unflatten(-1, (6, size)).transpose(1, 2), cos, sin)
        return merged(torch.nn.functional.scaled_dot_product_attention(q, k, v, enable_gqa=True))

    shapes = (3, rows, 6 * size), (rows, size), (rows, size), (3, 2, 300, size), (3, 2, 300, size)
    return in_torch(step, shapes=shapes)(dtype)
