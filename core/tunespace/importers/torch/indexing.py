"""PyTorch's operators that read or write at indices."""

from collections.abc import Sequence
from typing import Any

from tunespace.importers.torch.shapes import diagonal_length, memory_of, strided_positions
from tunespace.importers.torch.walk import NodeContext
from tunespace.kit import ops
from tunespace.kit.ops import Size, Value

CONVERTERS = converts = ops.Converters()

_COMBINATIONS = {None: "replace", "add": "sum", "multiply": "prod", "sum": "sum", "prod": "prod", "mean": "mean"}
_COMBINATIONS |= {"amax": "max", "amin": "min"}

converts |= {
    "embedding": lambda table, index, *_for_gradients: ops.take(table, index, 0, from_end=False),
    "nonzero": lambda x: ops.swap_axes(ops.nonzero(x)),
    "take": lambda x, index: ops.take(ops.reshape(x, [x.count]), index, 0),
}


def _with_an_axis(x: Value) -> Value:
    return x if x.rank else ops.reshape(x, [1])


def _unpermuted(x: Value, order: Sequence[int]) -> Value:
    return ops.permute(x, sorted(range(x.rank), key=order.__getitem__))


@converts("index_select.default")
def _index_select(x: Value, axis: int, index: Value) -> Value:
    result = ops.take(_with_an_axis(x), _with_an_axis(index), axis, from_end=False)
    return result if x.rank else ops.reshape(result, ())


@converts("gather.default")
def _gather(x: Value, axis: int, index: Value) -> Value:
    if 0 in index.shape:
        return ops.full(index.shape, 0, x.dtype)
    x, axis = _with_an_axis(x), ops.axis_of(axis, x.rank)
    at = ops.checked(_with_an_axis(index), x.shape[axis], from_end=False)
    return ops.reshape(ops.take_along(x, at, axis), index.shape)


@converts("masked_select")
def _masked_select(x: Value, mask: Value) -> Value:
    x, mask = (ops.broadcast_to(each, ops.broadcast_shapes(x.shape, mask.shape)) for each in (x, mask))
    return ops.gather(ops.reshape(x, [x.count]), [ops.true_positions(mask)])


def _advanced(x: Value, indices: Sequence[Value | None], is_trusted: bool) -> tuple[list[int], int, list[Value]]:
    """An order of axes in which the indexed ones are neighbours, where those start, and the index into each."""
    by_axis, axis = dict[int, Value](), 0
    for index in indices:
        if index is not None and index.dtype in ("bool", "uint8"):
            for size, length in zip(index.shape, x.shape[axis:], strict=False):
                ops.require_equal(size, length, "the sizes of the mask and the tensor,")
            found = ops.nonzero(index)
            by_axis |= {axis + row: ops.select(found, 0, row) for row in range(index.rank)}
            axis += index.rank - 1
        elif index is not None:
            position = ops.cast(index, "int64")
            by_axis[axis] = (
                position + ops.cast(position < 0, "int64") * x.shape[axis]
                if is_trusted
                else ops.checked(index, x.shape[axis])
            )
        axis += 1
    axes = list(by_axis)
    if axes == list(range(axes[0], axes[-1] + 1)):
        return list(range(x.rank)), axes[0], list(by_axis.values())
    return [*axes, *(axis for axis in range(x.rank) if axis not in by_axis)], 0, list(by_axis.values())


@converts("index.Tensor", "_unsafe_index")
def _index(x: Value, indices: Sequence[Value | None], *, node: NodeContext) -> Value:
    order, first, positions = _advanced(x, indices, node.name == "_unsafe_index")
    return ops.gather(ops.permute(x, order), positions, first)


@converts("index_put", "_unsafe_index_put")
def _index_put(x: Value, indices: Sequence[Value | None], new: Value, accumulates: bool, *, node: NodeContext) -> Value:
    new, given = ops.cast(new, x.dtype), [index for index in indices if index is not None]
    if len(given) == 1 and given[0].dtype == "bool" and new.count == 1:  # no need to count the elements
        before = next(axis for axis, index in enumerate(indices) if index is not None)
        mask, new = (
            ops.reshape(given[0], [*given[0].shape, *[1] * (x.rank - before - given[0].rank)]),
            ops.reshape(new, ()),
        )
        return ops.where(mask, x + new if accumulates else new, x)
    order, first, positions = _advanced(x, indices, node.name != "index_put")
    rank = x.rank - len(positions) + max(position.rank for position in positions)
    new = ops.reshape(new, new.shape[max(new.rank - rank, 0) :])
    return _unpermuted(
        ops.scatter_at(ops.permute(x, order), positions, new, first, "sum" if accumulates else "replace"), order
    )


@converts("scatter", "scatter_add", "scatter_reduce")
def _scatter(
    x: Value,
    axis: int,
    index: Value,
    new: Any,
    reduce: str | None = None,
    *,
    include_self: bool = True,
    node: NodeContext,
) -> Value:
    if 0 in index.shape:
        return x
    target, axis, index = _with_an_axis(x), ops.axis_of(axis, x.rank), _with_an_axis(index)
    at = ops.checked(index, target.shape[axis], from_end=False)
    new = _with_an_axis(new) if isinstance(new, Value) else ops.full(index.shape, new, x.dtype)

    def write(into: Value, values: Value, combine: str) -> Value:
        return ops.scatter_along(into, at, values, axis, combine)

    combine = "sum" if node.name == "scatter_add" else _COMBINATIONS[reduce]
    return ops.reshape(ops.reduced_into(target, write, new, combine, include_self), x.shape)


@converts("index_add.default", "index_copy.default", "index_reduce", "index_fill.int_Scalar", "index_fill.int_Tensor")
def _write_slices(
    x: Value,
    axis: int,
    index: Value,
    new: Any,
    reduce: str | None = None,
    *,
    alpha: Any = 1,
    include_self: bool = True,
    node: NodeContext,
) -> Value:
    target, axis = _with_an_axis(x), ops.axis_of(axis, x.rank)
    at = ops.checked(_with_an_axis(index), target.shape[axis], from_end=node.name == "index_fill")
    shape = ops.with_size(target.shape, axis, index.count)
    new = ops.full(shape, new, x.dtype) if node.name == "index_fill" else ops.reshape(new, shape)

    def write(into: Value, values: Value, combine: str) -> Value:
        return ops.scatter(into, at, values, axis, combine)

    reduce, new = ("add", new if alpha == 1 else new * alpha) if node.name == "index_add" else (reduce, new)
    return ops.reshape(ops.reduced_into(target, write, new, _COMBINATIONS[reduce], include_self), x.shape)


@converts("slice_scatter")
def _slice_scatter(x: Value, new: Value, axis: int, start: Size | None, stop: Size | None, step: int) -> Value:
    axis, new = ops.axis_of(axis, x.rank), ops.cast(new, x.dtype)
    if step != 1 or x.attributes.get("is_state"):  # a scatter can write a buffer where it lies
        return ops.scatter(x, ops.sliced(ops.iota(x.shape[axis]), 0, start, stop, step), new, axis)
    before = ops.sliced(x, axis, 0, start or 0)
    end = before.shape[axis] + new.shape[axis]
    return ops.concat([before, new, ops.narrow(x, axis, end, x.shape[axis] - end)], axis)


@converts("select_scatter")
def _select_scatter(x: Value, new: Value, axis: int, index: Size) -> Value:
    ops.select(x, axis, index)  # checks the index
    return _slice_scatter(x, ops.unsqueeze(new, axis), axis, index, None, 1)


@converts("diagonal_scatter")
def _diagonal_scatter(x: Value, new: Value, offset: int, first: int, second: int) -> Value:
    pair = [ops.axis_of(first, x.rank), ops.axis_of(second, x.rank)]
    order = [*(axis for axis in range(x.rank) if axis not in pair), *pair]
    at = ops.iota(diagonal_length(x.shape[first], x.shape[second], offset))
    positions = [at + max(-offset, 0), at + max(offset, 0)]
    return _unpermuted(ops.scatter_at(ops.permute(x, order), positions, ops.cast(new, x.dtype), x.rank - 2), order)


@converts("as_strided_scatter", "prims.as_strided_scatter")
def _as_strided_scatter(
    x: Value, new: Value, sizes: Sequence[Size], strides: Sequence[Size], offset: Size | None, *, node: NodeContext
) -> Value:
    memory, order = memory_of(x, node.examples[0])
    written = ops.scatter_at(memory, [strided_positions(memory, sizes, strides, offset)], new, 0)
    return _unpermuted(ops.reshape(written, [x.shape[axis] for axis in order]), order)


@converts("masked_scatter")
def _masked_scatter(x: Value, mask: Value, source: Value) -> Value:
    x, mask = (ops.broadcast_to(each, ops.broadcast_shapes(x.shape, mask.shape)) for each in (x, mask))
    taken = ops.reshape(ops.running(ops.cast(ops.reshape(mask, [x.count]), "int64"), 0, "sum"), x.shape)
    ops.require_within(taken, 0, source.count, "the mask selects more elements than the source has", is_optional=True)
    return x if source.count == 0 else ops.where(mask, ops.gather(ops.reshape(source, [source.count]), [taken - 1]), x)


@converts("repeat_interleave.Tensor")
def _repeat_interleave(repeats: Value, *, output_size: Size | None) -> Value:
    ends = ops.running(ops.cast(repeats, "int64"), 0, "sum")
    length = ops.measured(ops.select(ends, 0, -1), 0) if output_size is None else output_size
    marks = ops.scatter(ops.full([length + 1], 0, "int64"), ends, ops.full(ends.shape, 1, "int64"), 0, "sum")
    return ops.cast(ops.running(ops.narrow(marks, 0, 0, length), 0, "sum"), repeats.dtype)
