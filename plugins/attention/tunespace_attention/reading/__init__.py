"""Recognising attention in a TIR function by what it computes.

`blocks` inlines the function, `softmax` finds the two products and the softmax between them, `layouts` gives each axis
its role, and `masks` separates the keys that a row cannot see from the rest of its scores.
"""

from tvm import tirx

from tunespace.api import Declined
from tunespace_attention.expressions import cast, narrowed, without_scale
from tunespace_attention.problem import Attention, Mask
from tunespace_attention.reading.blocks import NOT_IN_PLACE, Blocks, NotAttention
from tunespace_attention.reading.constants import folded
from tunespace_attention.reading.layouts import find_layouts
from tunespace_attention.reading.masks import split_mask
from tunespace_attention.reading.softmax import find_softmax

__all__ = ["NOT_IN_PLACE", "find_attention"]


def find_attention(func: tirx.PrimFunc) -> Attention | Declined:
    try:
        return _read(func)
    except NotAttention as refusal:
        return Declined(str(refusal))


def _read(func: tirx.PrimFunc) -> Attention:
    blocks = Blocks(func)
    found = find_softmax(blocks)
    roles = find_layouts(blocks, found)
    score, mask = split_mask(folded(roles.in_own_axes(found.score)), found.product, roles)
    score, scale = without_scale(folded(cast(score, "float32")))
    score, first, end, result = (
        narrowed(part, roles.axes) for part in (score, mask.first, mask.end, folded(roles.in_own_axes(found.result)))
    )
    mask = Mask(first, end, None if mask.keys is None else narrowed(mask.keys, roles.axes))
    axes = roles.batch, roles.heads, roles.position, roles.key, roles.depth, roles.column
    finish = found.average, found.total, result, found.rounds_weights
    return Attention(tuple(func.params), *axes, *roles.tensors, found.product, score, scale, mask, *finish)
