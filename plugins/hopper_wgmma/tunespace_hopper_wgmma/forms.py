"""A form is one way for the kernel to compute a product: which boxes TMA brings, and where the results go."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from math import prod

from tunespace.api import Declined, Preparation
from tunespace.kit import Axes, ir, largest, size_of
from tunespace_hopper_wgmma.arrays import Array, Packing, ceil_div
from tunespace_hopper_wgmma.boxes import MAX_SIDE, Boxes, boxes_with_long_runs, fewest_boxes, lines
from tunespace_hopper_wgmma.epilogue import Epilogue, translate
from tunespace_hopper_wgmma.instruction import PARTS, SLAB_ROWS, Wgmma
from tunespace_hopper_wgmma.packing import prepared
from tunespace_hopper_wgmma.product import Product
from tunespace_hopper_wgmma.spans import Spans, load_spans, spans_of

MAX_ELEMENTS = 2**31
"""The limit on a tensor that threads index themselves, with 32 bits."""


@dataclass(frozen=True, eq=False)
class Form:
    product: Product
    """N is one axis. M and K have at least one each."""
    wgmma: Wgmma
    a: Spans
    b: Spans
    depth: Boxes
    """The part of K that each stage holds."""

    @cached_property
    def extents(self) -> tuple[int, int, int, int]:
        """The sizes of batch, M, N and K."""
        return size_of(self.product.batch), size_of(self.product.m), size_of(self.product.n), size_of(self.product.k)

    @cached_property
    def out_elements(self) -> int:
        return prod(ir.shape_of(self.product.gemm.c.buffer))

    @cached_property
    def out_bytes(self) -> int:
        return ir.bytes_of(self.product.gemm.c.dtype)

    @cached_property
    def a_along_k(self) -> bool:
        return self.a.each[0].axis in self.product.k

    @cached_property
    def b_along_k(self) -> bool:
        return self.b.each[0].axis in self.product.k

    @cached_property
    def b_has_batches(self) -> bool:
        """Whether tiles of different batches or phases differ in what they load of B."""
        return bool(self.product.starts) or any(self.product.b.layout[axis] for axis in self.product.batch)

    @cached_property
    def k_steps(self) -> int:
        """How many stages one tile goes through, at most."""
        return self.depth.count

    @cached_property
    def mean_k_steps(self) -> float:
        """The same on average over the phases of a transposed convolution, some of which may have fewer taps."""
        limits = [(axis, limit.numbers) for axis, limit in self.product.limits.items() if axis in self.product.k]
        return self.k_steps * prod(sum(taps) / len(taps) / axis.extent for axis, taps in limits)

    @cached_property
    def parts(self) -> int:
        """The instructions for one stage. Where a line is short, those that would multiply only zeros are left out."""
        is_line = self.depth.sides[-1] == self.wgmma.k_tile
        return min(PARTS, ceil_div(largest(self.product.k[-1].extent) * PARTS, self.wgmma.k_tile)) if is_line else PARTS

    @cached_property
    def copies(self) -> list[Packing]:
        return [array.source for array in (self.product.a, self.product.b) if isinstance(array.source, Packing)]

    @cached_property
    def packings(self) -> list[Packing]:
        """The copies that a first launch has to make at every call."""
        return [copy for copy in self.copies if copy.original.source not in self.product.constants]

    @cached_property
    def preparations(self) -> dict[Packing, Preparation]:
        """The other copies, which are of constants."""
        return {copy: prepared(copy, self.product.gemm.parameters) for copy in self.copies if copy not in self.packings}

    @cached_property
    def epilogue(self) -> Epilogue:
        return translate(self.product, self.wgmma)

    @cached_property
    def out(self) -> Spans | None:
        """The output's map, if TMA can store it. A row must end on a whole vector, to spare what follows it."""
        product, (n,) = self.product, self.product.n
        if product.out is None or product.out.element_bytes not in (2, 4) or n.extent % product.out.lanes:
            return None
        spans = spans_of(product.out, n, product.m)
        return None if isinstance(spans, Declined) or set(product.m) & set(product.limits) else spans

    @cached_property
    def rows(self) -> Callable[[int], Boxes | None]:
        """Gives the boxes that cover M for a height of tile, or None if there are none. It remembers its answers."""
        return cache(self._rows)

    def _rows(self, tile_m: int) -> Boxes | None:
        axes = self.product.m
        if not self.a_along_k:
            return lines(axes, tile_m if len(axes) == 1 else SLAB_ROWS)
        if len(axes) == 1:
            return lines(axes, tile_m) if tile_m * _steps(self.a, axes)[0] <= MAX_SIDE else None
        choose = boxes_with_long_runs if self.epilogue.store.is_along_m else fewest_boxes
        return choose(axes, _steps(self.a, axes), tile_m)

    def swapped(self) -> Form:
        """The transposed product of two matrices. wgmma's M is 64 at least, but its N goes down to 8."""
        product = replace(self.product, m=self.product.n, n=self.product.m, a=self.product.b, b=self.product.a)
        return Form(product, replace(self.wgmma, a=self.wgmma.b, b=self.wgmma.a), self.b, self.a, self.depth)


def operand_spans(array: Array, own: Axes, k: Axes, wgmma: Wgmma) -> Spans | Declined:
    """An operand's map, where `own` are its axes of M or N, and a box reaches along the axes `k`."""
    found = load_spans(array, k[-1], own) if len(k) == 1 else Declined("is not contiguous along its channels")
    if isinstance(found, Spans) or array.layout[own[-1]] != 1:
        return found
    if not wgmma.can_transpose:
        return Declined(f"is not contiguous along K, which wgmma needs of {array.dtype}")
    return load_spans(array, own[-1], k)


def form_of(product: Product, wgmma: Wgmma, *, sums_boxes: bool = False) -> Form | Declined:
    """The form in which TMA reads the product's arrays as they are.

    With `sums_boxes`, a stage holds a box of all the axes of K, as it does for the gradient of a weight.
    """
    k = product.k if sums_boxes else product.k[-1:]
    if isinstance(a := operand_spans(product.a, product.m, k, wgmma), Declined):
        return Declined(f"{product.gemm.a.buffer.name} {a.reason}")
    if isinstance(b := operand_spans(product.b, product.n, k, wgmma), Declined):
        return Declined(f"{product.gemm.b.buffer.name} {b.reason}")
    steps = tuple(map(max, _steps(a, k), _steps(b, k)))
    depth = fewest_boxes(k, steps, wgmma.k_tile) if len(k) > 1 else lines(product.k, wgmma.k_tile)
    if depth is None or (len(k) == 1 and steps[0] > 1):
        return Declined("its window takes longer steps than a box can")
    form = Form(product, wgmma, a, b, depth)
    copied = [tensor for packing in form.copies for tensor in (packing.size, packing.original.layout.bounds[1])]
    if max(map(largest, copied), default=0) >= MAX_ELEMENTS:
        return Declined("a tensor has more elements than an index of 32 bits reaches")
    return form


def _steps(spans: Spans, axes: Axes) -> tuple[int, ...]:
    """How many elements of the map a box steps over along each axis."""
    steps = {span.axis: span.step for span in spans.each}
    return tuple(steps.get(axis, 1) for axis in axes)
