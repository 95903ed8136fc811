"""The expression for one element of a value that views and elementwise steps make from tensors in memory."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from itertools import accumulate

from tvm import tirx
from tvm.ir import Expr

from tunespace.graph.lowering.scalars import SizeVariables, apply_elementwise, converted, index, literal
from tunespace.kit import ir, ops
from tunespace.kit.ops import Kind, Size, Value

Indices = Sequence[Expr]
Element = Callable[[Indices], Expr]
"""Gives the expression for one element of a value."""


class Elements:
    """`loads` reads each value that is in memory. Any other value has to be added, after its inputs."""

    def __init__(self, loads: Mapping[Value, Element], variables: SizeVariables) -> None:
        self._elements, self._size = dict(loads), variables

    def add(self, value: Value) -> None:
        self._elements[value] = self._element_of(value)

    def read(self, value: Value, at: Indices) -> Expr:
        """The element of `value` that broadcasts to the position `at`."""
        own = at[len(at) - value.rank :]
        return self._elements[value]([index(0) if size == 1 else i for i, size in zip(own, value.shape, strict=True)])

    def _sizes(self, sizes: Sequence[Size]) -> list[Expr]:
        return list(map(self._size, sizes))

    def _element_of(self, value: Value) -> Element:
        if value.op.kind is Kind.ELEMENTWISE:
            return partial(self._elementwise, value)
        if value.op.kind in (Kind.REDUCTION, Kind.PRODUCT, Kind.OPAQUE):
            raise ValueError(f"{value.op.name} cannot share this kernel")
        return lambda at: getattr(self, f"_at_{value.op.name}")(value, list(at))

    def _elementwise(self, value: Value, at: Indices) -> Expr:
        operands = {operand: self.read(operand, at) for operand in dict.fromkeys(value.inputs)}
        return apply_elementwise(value.op.name, value.dtype, *map(operands.__getitem__, value.inputs))

    def _at_constant(self, value: Value, at: list[Expr]) -> Expr:
        return _chosen([literal(number, value.dtype) for number in ops.contents_of(value).ravel().tolist()], value, at)

    def _at_sizes(self, value: Value, at: list[Expr]) -> Expr:
        return _chosen([converted(size, value.dtype) for size in self._sizes(value.attributes["sizes"])], value, at)

    def _at_arange(self, _: Value, at: list[Expr]) -> Expr:
        return converted(at[0], "int64")

    def _at_broadcast_to(self, value: Value, at: list[Expr]) -> Expr:
        return self.read(value.inputs[0], at)

    _at_copy = _at_broadcast_to

    def _at_transpose(self, value: Value, at: list[Expr]) -> Expr:
        return self.read(value.inputs[0], [at[value.attributes["order"].index(axis)] for axis in range(value.rank)])

    def _at_reshape(self, value: Value, at: list[Expr]) -> Expr:
        source = value.inputs[0]
        inner = [index(0)] * source.rank
        for outer_axes, inner_axes in ops.matching_runs(value.shape, source.shape):
            flat = reduce(lambda sofar, axis: sofar * self._size(value.shape[axis]) + at[axis], outer_axes, index(0))
            for axis in reversed(inner_axes[1:]):
                flat, inner[axis] = flat // self._size(source.shape[axis]), flat % self._size(source.shape[axis])
            for axis in inner_axes[:1]:
                inner[axis] = flat
        return self.read(source, inner)

    def _at_strided_slice(self, value: Value, at: list[Expr]) -> Expr:
        for axis, start, step in zip(*(value.attributes[name] for name in ("axes", "starts", "steps")), strict=True):
            at[axis] = at[axis] * self._size(step) + self._size(start)
        return self.read(value.inputs[0], at)

    def _at_window(self, value: Value, at: list[Expr]) -> Expr:
        source = value.inputs[0]
        for tap, (axis, stride, dilation) in zip(at[source.rank :], value.attributes["steps"], strict=True):
            at[axis] = at[axis] * stride + tap * dilation
        return self.read(source, at[: source.rank])

    def _at_pad(self, value: Value, at: list[Expr]) -> Expr:
        (source, fill), inside = value.inputs, []
        for axis, before in zip(value.attributes["axes"], self._sizes(value.attributes["before"]), strict=True):
            inside += [at[axis] >= before, at[axis] < before + self._size(source.shape[axis])]
            at[axis] = at[axis] - before
        return tirx.if_then_else(tirx.all(*inside), self.read(source, at), self.read(fill, []))

    def _at_concatenate(self, value: Value, at: list[Expr]) -> Expr:
        (axis,) = value.attributes["axes"]
        starts = self._sizes([0, *accumulate(part.shape[axis] for part in value.inputs[:-1])])
        element = self.read(value.inputs[0], at)
        for part, start in zip(value.inputs[1:], starts[1:], strict=True):
            later = self.read(part, [*at[:axis], at[axis] - start, *at[axis + 1 :]])
            element = tirx.if_then_else(at[axis] >= start, later, element)
        return element

    def _at_take(self, value: Value, at: list[Expr]) -> Expr:
        (source, *indices), axis = value.inputs, value.attributes["axis"]
        end = axis + max(each.rank for each in indices)
        picks = [
            self._clamped(converted(self.read(each, at[axis:end]), "int64"), size)
            for each, size in zip(indices, source.shape[axis:], strict=False)
        ]
        return self.read(source, [*at[:axis], *picks, *at[end:]])

    def _at_stretch(self, value: Value, at: list[Expr]) -> Expr:
        source, (axis, times, offset) = value.inputs[0], (value.attributes[key] for key in ("axis", "times", "offset"))
        position, last = (at[axis] + offset) // times, (value.shape[axis] - 1 + offset) // times
        is_inside = offset >= 0 and ops.is_at_least(source.shape[axis] - last, 1)
        at[axis] = position if is_inside else self._clamped(position, source.shape[axis])
        return self.read(source, at)

    def _clamped(self, position: Expr, length: Size) -> Expr:
        return tirx.max(tirx.min(position, self._size(length) - 1), index(0))


def _chosen(options: Sequence[Expr], value: Value, at: Indices) -> Expr:
    """The option at the flat position `at` within a small value."""
    flat = reduce(lambda sofar, pair: sofar * pair[1] + pair[0], zip(at, value.shape, strict=True), index(0))
    element = options[0]
    for position, option in enumerate(options[1:], 1):
        element = tirx.Select(tirx.EQ(flat, tirx.const(position, ir.dtype_of(flat))), option, element)
    return element
