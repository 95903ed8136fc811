"""PyTorch's attention, as its fused kernels compute it: products of the inputs' own type, and float32 in between."""

from collections.abc import Sequence
from math import inf

from tvm import relax, te, tirx
from tvm.ir import Expr

from tunespace.graph.bindings import dtype_of, shape_of, wide_type


def attention(
    builder: relax.BlockBuilder,
    query: Expr,
    key: Expr,
    value: Expr,
    attn_mask: Expr | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Expr:
    """Emit attention. The arguments after `builder` are those of PyTorch's `scaled_dot_product_attention`."""
    if dropout_p:
        raise ValueError("attention has dropout; export the module after .eval()")
    op, dtype, shape = relax.op, dtype_of(query), shape_of(query) or []
    wide, rank = wide_type(dtype), key.ty.ndim
    if enable_gqa:
        key, value = (op.repeat(heads, int(shape[-3]) // int(heads.ty.shape[-3]), rank - 3) for heads in (key, value))
    scores = op.matmul(query, op.permute_dims(key, [*range(rank - 2), rank - 1, rank - 2]), out_dtype=wide)
    scores = scores * relax.const(int(shape[-1]) ** -0.5 if scale is None else scale, wide)
    if attn_mask is not None and dtype_of(attn_mask) == "bool":
        scores = scores + op.where(attn_mask, relax.const(0, wide), relax.const(-inf, wide))
    elif attn_mask is not None:
        scores = scores + op.astype(attn_mask, wide)
    weights = builder.emit_te(_softmax, builder.emit(scores), is_causal, dtype, primfunc_name_hint="softmax")
    return builder.emit(op.matmul(weights, value))


def _softmax(scores: te.Tensor, is_causal: bool, dtype: str) -> te.Tensor:
    """Softmax along the last axis. A row in which everything is masked gives zeros."""
    wide, rows = str(scores.dtype), scores.shape[:-1]
    k, n = (te.reduce_axis((0, scores.shape[-1]), "k") for _ in range(2))

    def score(at: Sequence[Expr]) -> Expr:
        value = scores[tuple(at)].asobject()
        return tirx.Select(at[-1] <= at[-2], value, tirx.const(-inf, wide)) if is_causal else value

    # The maximum starts from the lowest finite number, so a masked row's exponentials are zero, and not NaN.
    peak = te.compute(rows, lambda *i: te.max(score([*i, k.var]), axis=k), "peak")
    exp = te.compute(scores.shape, lambda *i: tirx.exp(score(i) - peak[i[:-1]]), "exp")
    total = te.compute(rows, lambda *i: te.sum(exp[(*i, n)], axis=n), "total")
    one = tirx.const(1, wide)  # any other row's sum holds the exponential of zero
    return te.compute(scores.shape, lambda *i: (exp[i] / tirx.max(total[i[:-1]], one)).astype(dtype), "softmax")
