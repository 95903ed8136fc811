"""Recognise a contraction from what a block computes, whatever its names, axis order or index width."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from tvm import s_tir, tirx
from tvm.ir import Expr, TensorLoad, Var
from tvm_ffi import structural_equal

from tunespace.api.components import Declined
from tunespace.api.ir import constant, dtype_of, loads, shape_of, variables


@dataclass(frozen=True, eq=False)
class Axis:
    var: Var
    extent: int


def coordinates(axes: Sequence[Axis], index: Expr) -> dict[Var, Expr]:
    """Each axis's value at a position in the sequence that runs over them all."""
    values = [index // prod(x.extent for x in axes[i + 1 :]) for i in range(len(axes))]
    return {x.var: value if x is axes[0] else value % x.extent for x, value in zip(axes, values, strict=True)}


@dataclass(frozen=True, eq=False)
class Operand:
    """One access: `buffer[indices]`, with the indices in terms of the block's axes."""

    buffer: Var
    indices: tuple[Expr, ...]

    @property
    def dtype(self) -> str:
        return dtype_of(self.buffer)

    def position(self, axis: Axis) -> int:
        """The last dimension that `axis` indexes, or -1."""
        uses = [i for i, x in enumerate(self.indices) if axis.var in variables(x)]
        return uses[-1] if uses else -1

    def innermost(self, axes: tuple[Axis, ...]) -> int:
        """The last dimension that any of `axes` indexes, or -1."""
        return max((self.position(x) for x in axes), default=-1)

    def has_vectors(self, axis: Axis, lanes: int) -> bool:
        """Whether each `lanes` values of `axis`, from a multiple of `lanes` on, are aligned neighbours in memory."""
        *outer, last = self.indices
        is_last = last.same_as(axis.var) and axis.var not in variables(outer)
        return is_last and axis.extent % lanes == shape_of(self.buffer)[-1] % lanes == 0


@dataclass(frozen=True, eq=False)
class Contraction:
    """`c[batch, m, n] = sum over k of a[batch, m, k] * b[batch, n, k]`, where each name is a list of axes.

    Indices may mix axes, so a convolution is one too. Axes of extent 1 belong to no list. Each list is
    in memory order, outermost first.
    """

    a: Operand
    b: Operand
    c: Operand
    batch: tuple[Axis, ...]
    m: tuple[Axis, ...]
    n: tuple[Axis, ...]
    k: tuple[Axis, ...]

    @property
    def axes(self) -> tuple[Axis, ...]:
        return self.batch + self.m + self.n + self.k

    @property
    def extents(self) -> tuple[int, int, int, int]:
        """The sizes of batch, M, N and K."""
        batch, m, n, k = (prod(x.extent for x in axes) for axes in (self.batch, self.m, self.n, self.k))
        return batch, m, n, k

    @property
    def a_transposed(self) -> bool:
        """Whether A lies in memory as K x M."""
        return self.a.innermost(self.m) >= self.a.innermost(self.k)

    @property
    def b_transposed(self) -> bool:
        """Whether B lies in memory as N x K, like the weight of a dense layer."""
        return self.b.innermost(self.k) > self.b.innermost(self.n)

    def swapped(self) -> "Contraction":
        """The same computation with the roles of A and B, and so of M and N, exchanged."""
        return Contraction(self.b, self.a, self.c, self.batch, self.n, self.m, self.k)

    def along_rows(self) -> "Contraction":
        """Swapped if need be, so that N runs along the output's rows."""
        return self.swapped() if self.c.innermost(self.m) > self.c.innermost(self.n) else self


def find_contraction(block: s_tir.SBlock) -> Contraction | Declined:
    """The contraction that `block` computes, or why it is none."""
    if not any(x.iter_type == tirx.IterVar.CommReduce for x in block.iter_vars):
        return Declined("has no reduction")
    factors = _factors(block.body)
    if isinstance(factors, Declined):
        return factors
    if block.init is not None and not _is_zero_fill(block.init):
        return Declined("its sum does not start from zero")
    a, b = (Operand(x.source, tuple(x.indices)) for x in factors)
    c = Operand(block.body.buffer, tuple(block.body.indices))
    if any(loads(list(x.indices)) for x in (a, b, c)):
        return Declined("an operand is indexed by the values of another tensor")
    return _classify(block, a, b, c)


def _factors(body: tirx.Stmt) -> tuple[TensorLoad, TensorLoad] | Declined:
    if not isinstance(body, tirx.BufferStore) or not isinstance(body.value, tirx.Add):
        return Declined("its reduction is not a sum")
    for total, term in ((body.value.a, body.value.b), (body.value.b, body.value.a)):
        if _reads_back(total, body) and isinstance(term, tirx.Mul):
            a, b = (x.value if isinstance(x, tirx.Cast) else x for x in (term.a, term.b))
            if isinstance(a, TensorLoad) and isinstance(b, TensorLoad):
                return a, b
    return Declined("does not sum products of two tensors' elements")


def _reads_back(value: Expr, store: tirx.BufferStore) -> bool:
    same_buffer = isinstance(value, TensorLoad) and value.source.same_as(store.buffer)
    return same_buffer and structural_equal(value.indices, store.indices)


def _is_zero_fill(init: tirx.Stmt) -> bool:
    value = init.value if isinstance(init, tirx.BufferStore) else None
    return isinstance(value, tirx.IntImm | tirx.FloatImm) and value.value == 0


def _classify(block: s_tir.SBlock, a: Operand, b: Operand, c: Operand) -> Contraction | Declined:
    roles: dict[str, list[Axis]] = {"batch": [], "m": [], "n": [], "k": []}
    for iterator in block.iter_vars:
        extent = constant(iterator.dom.extent)
        if extent is None or constant(iterator.dom.min) != 0:
            return Declined(f"axis {iterator.var.name} has no fixed range from zero")
        axis = Axis(iterator.var, extent)
        if extent == 1:
            continue
        reduces = iterator.iter_type == tirx.IterVar.CommReduce
        in_a, in_b = a.position(axis) >= 0, b.position(axis) >= 0
        if reduces and in_a and in_b:
            roles["k"].append(axis)
        elif not reduces and (in_a or in_b) and any(axis.var.same_as(x) for x in c.indices):
            roles["batch" if in_a and in_b else "m" if in_a else "n"].append(axis)
        else:
            return Declined(f"axis {iterator.var.name} is none of batch, M, N and K")
    batch, m, n = (tuple(sorted(roles[x], key=c.position)) for x in ("batch", "m", "n"))
    k = tuple(roles["k"])
    leader = a if a.innermost(k) > a.innermost(m) else b  # the operand that runs along K, if one does
    return Contraction(a, b, c, batch, m, n, tuple(sorted(k, key=leader.position)))
