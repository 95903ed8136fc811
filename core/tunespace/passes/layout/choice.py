"""What each layout costs on a target, and the choice that costs least over the whole graph."""

from collections import defaultdict
from collections.abc import Hashable, Mapping

from tunespace.api import Target
from tunespace.kit import ir
from tunespace.kit.ops import Graph, Kind, Value
from tunespace.passes.layout.cut import NO, YES, Choices
from tunespace.passes.layout.orders import Order, Reordering, moves_data, moving_axes
from tunespace.passes.traffic import VECTOR_BYTES, bytes_in, launch_cost

# The costs are in passes over the tensor's bytes. A copy is two passes.
_COPY = 2.0
_FUSED_TRANSPOSITION = 1.0  # a kernel that is there anyway reads or writes across the rows
_SHORT_ROWS = 0.25  # a window slides along the rows of one channel, so the vectors at their ends are ragged
_GATHERED_BYTES = 16.0  # each byte of each window is fetched by itself
_SECOND_READ = 0.5  # a norm whose rows are not contiguous reads them again, mostly from the cache


def is_depthwise(convolution: Value) -> bool:
    return convolution.attributes["groups"] > 1 and convolution.inputs[1].shape[1] == 1


def choose(graph: Graph, possible: Mapping[Value, Reordering], target: Target) -> set[Value]:
    """The values to compute in their other order. For a convolution, the choice is about the image that it reads."""
    choices, values = Choices(), graph.values()
    for value, reordering in possible.items():
        choices.pay(value, if_no=_cost(value, None, target), if_yes=_cost(value, reordering.order, target))
    # For a tensor and an order of its axes: the choices that would read it so. NO stands for any plain reader.
    wanted = defaultdict[tuple[Value, tuple[int, ...]], list[Hashable]](list)
    plain_readers = defaultdict[Value, list[Hashable]](list, {root: [NO] for root in graph.roots})
    for value in values:
        own = possible[value].operands if value in possible else [None] * len(value.inputs)
        reader = YES if value.op.name == "transpose" else value
        for operand, order in zip(value.inputs, own, strict=True):
            plain_readers[operand].append(NO if order is None else reader)
            if order is not None:
                wanted[operand, tuple(moving_axes(operand.shape, order))].append(reader)
    for value in possible.keys() & plain_readers.keys():
        cost = _transposition_cost(value, possible[value].order, False, target)
        choices.pay_if_any_differs(_maker(value), plain_readers[value], cost, when=True)
    for (value, axes), readers in wanted.items():
        is_made_so = value in possible and tuple(moving_axes(value.shape, possible[value].order)) == axes
        feeds_a_product = any(isinstance(reader, Value) and reader.op.kind is Kind.PRODUCT for reader in readers)
        cost = _transposition_cost(value, axes, feeds_a_product, target)
        choices.pay_if_any_differs(_maker(value) if is_made_so else NO, readers, cost, when=False)
    return {value for value in choices.cheapest() if isinstance(value, Value)}


def _maker(value: Value) -> Hashable:
    """The choice that decides in which order a value is made. A product's sums always have their channels last."""
    is_product = value.op.kind is Kind.PRODUCT and not is_depthwise(value)
    return YES if is_product or value.op.name == "transpose" else value


def _transposition_cost(value: Value, axes: Order, feeds_a_product: bool, target: Target) -> float:
    moving = [axis for axis in axes if value.shape[axis] != 1]
    if moving == sorted(moving) or value.op.name == "constant":
        return 0
    is_a_kernel = feeds_a_product and value.op.kind in (Kind.STORED, Kind.OPAQUE)
    return _COPY * bytes_in(value) + launch_cost(target) if is_a_kernel else _FUSED_TRANSPOSITION * bytes_in(value)


def _cost(value: Value, order: Order | None, target: Target) -> float:
    """What an operation costs beyond its least, in `order` or else in the model's own."""
    if value.op.kind is Kind.PRODUCT:
        return 0 if order else _cost_of_channels_first(value, target)
    if value.op.kind is Kind.REDUCTION and value.shape == value.inputs[0].shape and "windows" not in value.attributes:
        axes = moving_axes(value.shape, order or tuple(range(value.rank)))
        is_reduced = [axis in value.attributes["axes"] for axis in axes]
        return 0 if is_reduced == sorted(is_reduced) else _SECOND_READ * bytes_in(value)
    return 0


def _cost_of_channels_first(convolution: Value, target: Target) -> float:
    image = convolution.inputs[0]
    if not moves_data(image.shape, (0, *range(2, image.rank), 1)):
        return bytes_in(image)  # both layouts are the same memory, and the rules know the other one better
    if is_depthwise(convolution):
        return _SHORT_ROWS * bytes_in(image)
    if target.is_cpu and not image.is_float:  # its bytes are multiplied in words, which would have to be gathered
        return _GATHERED_BYTES * bytes_in(image)
    has_narrow_pixels = isinstance(image.shape[1], int) and image.shape[1] * ir.bytes_of(image.dtype) < VECTOR_BYTES
    if has_narrow_pixels:  # such an image is gathered in either layout
        return _SHORT_ROWS * bytes_in(image)
    # A GPU's rule may have to repack the image in a launch of its own. That is never worse than a separate task.
    return _COPY * bytes_in(image) + launch_cost(target) / 2 if target.is_gpu else _COPY * bytes_in(image)
