"""A kernel as a TIR function. Each reduction is a block, and the work between them is inlined into those blocks."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import count
from typing import Any

from tvm import te, tirx
from tvm.ir import Expr, Var

from tunespace.graph.lowering.elements import Element, Elements, Indices
from tunespace.graph.lowering.parts import writing_a_part
from tunespace.graph.lowering.scalars import SizeVariables, converted, index
from tunespace.graph.lowering.serial import serial_function
from tunespace.graph.shapes import SCALARS_ARE_SIZES
from tunespace.kit import ir, ops
from tunespace.kit.ops import Graph, Kind, Size, Value

_PRODUCT = te.comm_reducer(lambda a, b: a * b, lambda dtype: tirx.const(1, dtype), "prod")
_REDUCERS = {"sum": te.sum, "prod": _PRODUCT, "max": te.max, "min": te.min}


def lower_kernel(kernel: Value) -> tuple[tirx.PrimFunc, dict[Var, Size]]:
    """The function of a kernel, and the size that each of its variables stands for.

    It takes the operands, then the sizes that no tensor's shape gives, and then the outputs.
    """
    parameters, result, variables = kernel.attributes["parameters"], primitives_of(kernel)[-1], SizeVariables()
    if result.op.kind is Kind.OPAQUE:
        func = serial_function(result, parameters, variables)
    else:
        outputs = list(result.inputs) if result.op.name == "part" else outputs_of(result)
        stages = _Stages(parameters, outputs, variables)
        numbers = variables.missing_from(value.shape for value in (*parameters, *outputs))
        func = te.create_prim_func([*stages.placeholders, *numbers, *stages.outputs])
        if result.op.name == "part":
            func = writing_a_part(func, list(map(int, result.shape)), **result.attributes)
    func = func.without_attr("global_symbol")
    sizes = {variable: size for size, variable in variables.items()}
    return (func.with_attr(SCALARS_ARE_SIZES, True) if sizes else func), sizes


def outputs_of(result: Value) -> list[Value]:
    """The tensors that a kernel with this result writes."""
    return list(result.inputs) if result.op.name == "several" else [result]


def primitives_of(kernel: Value) -> list[Value]:
    """A kernel's values with every composite one expanded, each after its inputs. The last is the result."""
    return ops.without(Graph({}, {"result": kernel.attributes["result"]}), *Kind).values()


class _Stages(Elements):
    def __init__(self, parameters: Sequence[Value], outputs: Sequence[Value], variables: SizeVariables) -> None:
        super().__init__({}, variables)
        self._outputs, self._numbers = outputs, count()
        self.placeholders = [te.placeholder(self._sizes(x.shape), x.dtype, x.attributes["name"]) for x in parameters]
        self._tensors = dict(zip(parameters, self.placeholders, strict=True))
        self._elements |= {value: _reading(tensor) for value, tensor in self._tensors.items()}
        members = [value for value in ops.in_order(outputs) if value not in self._elements]
        shared = {*_worth_a_block(members), *outputs}
        for value in members:
            self.add(value)
            if value in shared:
                self._elements[value] = _reading(self._tensor_of(value))
        self.outputs: list[te.Tensor] = []
        for position, output in enumerate(outputs):
            is_taken = output in parameters or output in outputs[:position]
            self.outputs.append(self._stage(output, "copy") if is_taken else self._tensor_of(output))

    def _compute(self, shape: Sequence[Size], element: Element, name: str) -> te.Tensor:
        return te.compute(self._sizes(shape), lambda *i: element(i), f"{name}{next(self._numbers) or ''}")

    def _stage(self, value: Value, name: str) -> te.Tensor:
        return self._compute(value.shape, self._elements[value], name)

    def _tensor_of(self, value: Value) -> te.Tensor:
        if value not in self._tensors:
            self._tensors[value] = self._stage(value, value.op.name)
        return self._tensors[value]

    def _element_of(self, value: Value) -> Element:
        name, kind = value.op.name, value.op.kind
        if kind is Kind.REDUCTION:
            return self._reduction(value)
        if kind is Kind.PRODUCT:
            self._tensors[value] = self._matmul(value) if name == "matmul" else self._convolution(value)
            return _reading(self._tensors[value])
        return super()._element_of(value)

    def _reduction(self, value: Value) -> Element:
        source, axes = value.inputs[0], value.attributes["axes"]
        terms = {axis: te.reduce_axis((index(0), self._size(source.shape[axis])), f"k{axis}") for axis in axes}
        kept = [axis for axis in range(value.rank) if axis not in axes or value in self._outputs]

        def element(at: Indices) -> Expr:
            where = dict(zip(kept, at, strict=True)) | {axis: term.var for axis, term in terms.items()}
            term = self.read(source, [where[axis] for axis in range(value.rank)])
            return _REDUCERS[value.op.name](term, axis=list(terms.values()))

        tensor = self._compute([value.shape[axis] for axis in kept], element, value.op.name)
        if value in self._outputs:
            self._tensors[value] = tensor
        return lambda at: _reading(tensor)([at[axis] for axis in kept])

    def _matmul(self, value: Value) -> te.Tensor:
        a, b = value.inputs
        k = te.reduce_axis((index(0), self._size(a.shape[-1])), "k")

        def element(at: Indices) -> Expr:
            *batch, i, j = at
            left, right = self.read(a, [*batch, i, k.var]), self.read(b, [*batch, k.var, j])
            return te.sum(converted(left, value.dtype) * converted(right, value.dtype), axis=k)

        return self._compute(value.shape, element, "matmul")

    def _convolution(self, value: Value) -> te.Tensor:
        (image, weight), window, rank = value.inputs, value.attributes, value.rank - 2
        is_last = window["channels_last"]
        is_image_last = is_last and not window.get("image_channels_first")

        def arranged(batch: Any, channel: Any, places: Sequence[Any]) -> list[Any]:
            return [batch, *places, channel] if is_image_last else [batch, channel, *places]

        padded, steps = self._tensor_of(image), arranged(1, 1, window["spread"])
        shape = [(size - 1) * step + 1 for size, step in zip(image.shape, steps, strict=True)]
        if set(steps) != {1}:
            padded = self._compute(shape, partial(_spread_out, padded, steps), "spread")
        if any(window["before"] + window["after"]):
            before, after = (arranged(0, 0, window[side]) for side in ("before", "after"))
            shape = list(map(sum, zip(shape, before, after, strict=True)))
            padded = self._compute(shape, partial(_with_zeros_around, padded, self._sizes(before), shape), "padded")
        outputs, channels = weight.shape[:-3:-1] if is_last else weight.shape[:2]
        sizes = self._sizes(weight.shape[:rank] if is_last else weight.shape[2:])
        taps = [te.reduce_axis((index(0), size), f"r{axis}") for axis, size in enumerate(sizes)]
        channel = te.reduce_axis((index(0), self._size(channels)), "rc")

        def element(at: Indices) -> Expr:
            output, places = (at[-1], at[1:-1]) if is_last else (at[1], at[2:])
            slides = zip(places, window["strides"], taps, window["dilations"], strict=True)
            group = output // self._size(outputs // window["groups"]) if window["groups"] > 1 else index(0)
            own = group * self._size(channels) + (channel.var if channels != 1 else 0)
            pixel = padded[tuple(arranged(at[0], own, [i * stride + r.var * step for i, stride, r, step in slides]))]
            offsets = [tap.var for tap in taps]
            tap = self.read(weight, [*offsets, channel.var, output] if is_last else [output, channel.var, *offsets])
            axes = [*taps, channel] if is_last else [channel, *taps]
            return te.sum(converted(pixel.asobject(), value.dtype) * converted(tap, value.dtype), axis=axes)

        return self._compute(value.shape, element, value.op.name)


def _reading(tensor: te.Tensor) -> Element:
    return lambda at: tensor(*at)


def _spread_out(image: te.Tensor, steps: Sequence[int], at: Indices) -> Expr:
    on_a_pixel = [tirx.EQ(i % step, index(0)) for i, step in zip(at, steps, strict=True) if step > 1]
    pixel = image(*(i // step for i, step in zip(at, steps, strict=True)))
    return tirx.if_then_else(tirx.all(*on_a_pixel), pixel, tirx.const(0, image.dtype))


def _with_zeros_around(image: te.Tensor, before: Sequence[Expr], shape: Sequence[Size], at: Indices) -> Expr:
    sides = list(zip(at, before, image.shape, shape, strict=True))
    padded = [
        (i, start, size) for i, start, size, whole in sides if not ir.is_zero(start) or ir.constant(size) != whole
    ]
    inside = [test for i, start, size in padded for test in (i >= start, i < start + size)]
    pixel = image(*(i - start for i, start, _, _ in sides))
    return tirx.if_then_else(tirx.all(*inside), pixel, tirx.const(0, image.dtype))


def _worth_a_block(members: Sequence[Value]) -> Iterator[Value]:
    """The elementwise values that would be costly to repeat: a shared exponential, and a row's own statistics."""
    readers, after_reduction = Counter(x for value in members for x in set(value.inputs)), set[Value]()
    for value in members:
        if value.op.kind is Kind.REDUCTION or after_reduction.intersection(value.inputs):
            after_reduction.add(value)
    for value in members:
        if value.op.name == "exp" and readers[value] > 1 and value in after_reduction:
            yield value
        if value.op.kind is Kind.ELEMENTWISE:
            smaller = (x for x in value.inputs if x in after_reduction and x.shape != value.shape)
            yield from (x for x in smaller if x.op.kind is Kind.ELEMENTWISE)
