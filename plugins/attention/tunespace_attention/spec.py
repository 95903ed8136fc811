"""The workload spec `attention:BxHxQxKxD:DTYPE`."""

from collections.abc import Callable
from dataclasses import dataclass
from math import inf

from tvm import te, tirx
from tvm.ir import Expr, Var

from tunespace.api import Operator, OperatorTypes
from tunespace.kit import ir


@dataclass(frozen=True)
class AttentionOperator(Operator):
    """Scaled dot-product attention: batch, heads, queries, keys and head size, with the tensors in that order too."""

    name: str = "attention"

    sizes = "BxHxQxKxD"
    aliases = ("sdpa",)

    def make(
        self,
        types: OperatorTypes,
        batch: int,
        heads: int,
        queries: int,
        keys: int,
        size: int,
        *,
        kv_heads: int = 0,
        causal: int = 0,
        window: int = 0,
        cap: int = 0,
        alibi: int = 0,
        bias: int = 0,
        padding: int = 0,
        lengths: int = 0,
    ) -> tuple[list[te.Tensor], te.Tensor]:
        """The queries stand at the last positions of the valid keys. A row that sees no key gives zeros."""
        kv_heads, wide = kv_heads or heads, types.accumulator
        if heads % kv_heads:
            raise ValueError(f"{heads} heads cannot be shared out evenly among kv_heads={kv_heads}")
        if not all(map(ir.is_float, (types.a, types.b, wide))):
            raise ValueError("attention needs floating-point types")
        q = te.placeholder((batch, heads, queries, size), types.a, "Q")
        k, v = (te.placeholder((batch, kv_heads, keys, size), types.b, name) for name in "KV")
        optional = {
            "slopes": (alibi, (heads,), wide),
            "score_bias": (bias, (heads, queries, keys), types.a),
            "is_valid": (padding, (batch, keys), "bool"),
            "lengths": (lengths, (batch,), "int32"),
        }
        given = {name: te.placeholder(shape, dtype, name) for name, (on, shape, dtype) in optional.items() if on}

        def shared(tensor: te.Tensor, b: Var, h: Var, *place: Var) -> Expr:
            return tensor[b, h // (heads // kv_heads), *place].astype(wide)

        d = te.reduce_axis((0, size), "d")
        products = te.compute(
            (batch, heads, queries, keys),
            lambda b, h, i, j: te.sum(q[b, h, i, d].astype(wide) * shared(k, b, h, j, d), axis=d),
            "products",
        )

        def score(b: Var, h: Var, i: Var, j: Var) -> Expr:
            valid = given["lengths"](b) if lengths else keys
            position = i + (valid - queries)
            value = products(b, h, i, j) * tirx.const(size**-0.5 / (cap or 1), wide)
            value = tirx.tanh(value) * tirx.const(cap, wide) if cap else value
            value = value + given["slopes"](h) * (j - position).astype(wide) if alibi else value
            value = value + given["score_bias"](h, i, j).astype(wide) if bias else value
            seen = [j <= position] * bool(causal) + [j > position - window] * bool(window)
            seen += [j < position + window] * bool(window and not causal) + [j < valid] * bool(lengths)
            seen += [given["is_valid"](b, j)] if padding else []
            return tirx.Select(tirx.all(*seen), value, tirx.const(-inf, wide)) if seen else value

        weights = _softmax(score, (batch, heads, queries), keys, wide)
        j = te.reduce_axis((0, keys), "j")

        def element(b: Var, h: Var, i: Var, e: Var) -> Expr:
            return te.sum(weights(b, h, i, j.var).astype(types.b).astype(wide) * shared(v, b, h, j, e), axis=j)

        return [q, k, v, *given.values()], te.compute((batch, heads, queries, size), element, "attention")


def _softmax(score: Callable[..., Expr], rows: tuple[int, ...], keys: int, dtype: str) -> Callable[..., Expr]:
    """Gives each weight. A row that holds nothing but minus infinity gets zeros."""
    j, k = te.reduce_axis((0, keys), "j"), te.reduce_axis((0, keys), "j")
    peak = te.compute(rows, lambda *row: te.max(score(*row, j.var), axis=j), "peak")
    exp = te.compute((*rows, keys), lambda *at: tirx.exp(score(*at) - peak(*at[:-1])), "exp")
    total = te.compute(rows, lambda *row: te.sum(exp(*row, k.var), axis=k), "total")

    def weight(*at: Var) -> Expr:
        summed = total(*at[:-1])
        return exp(*at) / tirx.Select(tirx.EQ(summed, tirx.const(0, dtype)), tirx.const(1, dtype), summed)

    return weight
