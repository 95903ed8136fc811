"""The epilogue of a product or a reduction: the steps that can follow as soon as one of its elements is known."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from tunespace.kit import ir
from tunespace.kit.ops import Kind, Value
from tunespace.passes.fusion.expressions import ANCHORS, expression_size
from tunespace.passes.traffic import Readers, only_widens, wants_in_memory

Order = tuple[int, ...]


def epilogue_ends(
    values: Sequence[Value], readers: Readers, roots: Collection[Value], largest: int
) -> dict[Value, Value]:
    """Map each anchor, and each value of its epilogue, to the one result that their kernel stores.

    No epilogue has an expression of more than `largest` operations.
    """
    anchors: dict[Value, Value] = {}
    orders: dict[Value, Order] = {}  # for each axis of a value, the axis of its anchor that it runs along
    followers = defaultdict[Value, list[Value]](list)
    positions, sizes = {value: position for position, value in enumerate(values)}, dict[Value, int]()
    for value in values:
        if value.op.kind in ANCHORS:
            anchors[value], sizes[value], orders[value] = value, 1, tuple(range(value.rank))
        elif feeding := [
            x for x in value.inputs if x in anchors and _order_after(value, x, anchors, orders) is not None
        ]:
            latest = max(feeding, key=lambda x: positions[anchors[x]])
            own = [x for x in value.inputs if anchors.get(x) is anchors[latest]]
            size = expression_size(value, [sizes[x] if x in own else 1 for x in value.inputs])
            if size <= largest and all(orders[x] == orders[latest] for x in own):
                orders[value] = _order_after(value, latest, anchors, orders) or ()
                anchors[value], sizes[value] = anchors[latest], size
        if value in anchors:
            followers[anchors[value]].append(value)
    ends: dict[Value, Value] = {}
    for members in followers.values():
        # An epilogue has one result, so it ends where nothing before is still to be read.
        unread, length = 0, 1
        for count, value in enumerate(members, 1):
            unread -= sum(anchors.get(x) is members[0] for x in set(value.inputs))
            if unread == 0 and (_needs_memory(value, readers, roots) or not _is_wider(value, members, length)):
                length = count
            unread += len(readers[value]) + (value in roots)
        ends |= dict.fromkeys(members[:length], members[length - 1])
    return ends


def _needs_memory(value: Value, readers: Readers, roots: Collection[Value]) -> bool:
    return value in roots or any(wants_in_memory(x, value) for x in readers[value])


def _is_wider(value: Value, members: Sequence[Value], length: int) -> bool:
    """Whether ending at `value` would store more bytes than ending after `length` members, and its readers going on."""
    anchor, end = members[0], members[length - 1]
    return only_widens(value) or (anchor.op.kind is Kind.PRODUCT and ir.bytes_of(value.dtype) > ir.bytes_of(end.dtype))


def _order_after(value: Value, operand: Value, anchors: dict[Value, Value], orders: dict[Value, Order]) -> Order | None:
    """The order of the anchor's axes in `value`, or None if `value` cannot follow `operand` in the anchor's kernel."""
    anchor = anchors[operand]
    if value.op.kind is Kind.ELEMENTWISE and anchor.op.kind is not Kind.OPAQUE:
        return orders[operand] if operand.shape == value.shape else None
    if value.op.name != "transpose" or anchor.op.kind is not Kind.PRODUCT:
        return None
    order, last = tuple(orders[operand][axis] for axis in value.attributes["order"]), value.rank - 1
    if anchor.op.name == "matmul":  # a tile can be stored along either of its sides
        return order if order[-1] >= last - 1 else None
    is_usual = order[-1] == last or order == (0, last, *range(1, last))
    return order if is_usual and anchor.attributes["channels_last"] else None
