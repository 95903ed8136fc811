"""Building values, and rewriting them.

A load has a *guard*, the condition under which it may run. All arithmetic runs whatever the conditions are, and a
choice then drops what is not wanted.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import prod

from tunespace.kit import ir
from tunespace.kit.run_time_sizes import largest, smallest
from tunespace.kit.streaming.algebra import indices
from tunespace.kit.streaming.algebra.nodes import FALSE, INDEX, TRUE, Node, constant, in_order, make


@dataclass(frozen=True)
class Tensor:
    name: str
    """Its name in generated source."""
    dtype: str
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def element_bytes(self) -> int:
        return ir.bytes_of(self.dtype)


def load(tensor: Tensor, address: Node, guard: Node = TRUE) -> Node:
    """The element at a flat address. Where the guard fails, the value is arbitrary."""
    if guard is FALSE:
        return constant(0, tensor.dtype)
    address = indices.recombined(address)
    if guard.load_depth and not address.load_depth and indices.within(address, tensor.size) is TRUE:
        # The load is safe anywhere, so it need not wait for other data.
        guard = indices.all_of(part for part in indices.conjuncts(guard) if not part.load_depth)
    return make("load", tensor.dtype, [address, guard], tensor)


def is_narrow_float(dtype: str) -> bool:
    return ir.is_float(dtype) and ir.bytes_of(dtype) < 4


def cast(value: Node, dtype: str) -> Node:
    """A conversion. Floats of under 32 bits convert only to and from float32, so others go through that."""
    if value.dtype == dtype:
        return value
    if value.dtype == INDEX and smallest(value.low) == largest(value.high) and dtype in ("int32", "int64"):
        return constant(smallest(value.low), dtype)
    if "float32" not in (value.dtype, dtype) and (is_narrow_float(value.dtype) or is_narrow_float(dtype)):
        value = cast(value, "float32")
    return make("Cast", dtype, [value])


def select(condition: Node, chosen: Node, otherwise: Node) -> Node:
    if condition is TRUE or chosen is otherwise:
        return chosen
    return otherwise if condition is FALSE else make("Select", chosen.dtype, [condition, chosen, otherwise])


def negation(condition: Node) -> Node:
    if condition.operation == "nonnegative":
        return indices.below(condition.operands[0], 0)
    return FALSE if condition is TRUE else TRUE if condition is FALSE else make("Not", "bool", [condition])


def apply(operation: str, *operands: Node) -> Node:
    """An operation whose result has the type of its operands."""
    return make(operation, operands[0].dtype, operands)


def with_operands(node: Node, operands: Sequence[Node]) -> Node:
    """A node like this one with other operands, simplified again."""
    match node.operation:
        case "sum":
            return indices.linear(zip(operands, node.detail[0], strict=True), node.detail[1])
        case "quotient":
            return indices.quotient(operands[0], node.detail)
        case "remainder":
            return indices.remainder(operands[0], node.detail)
        case "Min" | "Max" if node.dtype == INDEX:
            return indices.extreme(node.operation, *operands)
        case "nonnegative":
            return indices.nonnegative(*operands)
        case "all":
            return indices.all_of(operands)
        case "Not":
            return negation(*operands)
        case "Select":
            return select(*operands)
        case "Cast":
            return cast(operands[0], node.dtype)
        case "load":
            return load(node.detail, *operands)
    return make(node.operation, node.dtype, operands, node.detail, node.low, node.high)


def rewritten(roots: Sequence[Node], change: Callable[[Node, Node], Node]) -> list[Node]:
    """Rebuild expressions from the leaves up. `change` gets each old node and its rebuilt form, and may replace it."""
    new: dict[Node, Node] = {}
    for node in in_order(roots):
        operands = tuple(new[operand] for operand in node.operands)
        new[node] = change(node, node if operands == node.operands else with_operands(node, operands))
    return [new[root] for root in roots]


def substituted(
    roots: Sequence[Node], values: Mapping[Node, Node], valid: Mapping[Node, Node] | None = None
) -> list[Node]:
    """Put values in the place of variables. `valid` says, for an axis, where its value lies within its extent."""
    doubtful = {axis: condition for axis, condition in (valid or {}).items() if condition is not TRUE}

    def change(old: Node, new: Node) -> Node:
        if doubtful and new.operation == "load":
            conditions = [condition for axis, condition in doubtful.items() if axis in old.variables]
            return _under(new, indices.all_of(conditions))
        return values.get(old, new)

    return rewritten(roots, change)


def guarded(value: Node, condition: Node) -> Node:
    """The same value where `condition` holds. Elsewhere it neither loads nor divides by zero."""

    def change(_: Node, node: Node) -> Node:
        if node.operation in ("Div", "Mod", "FloorDiv", "FloorMod") and not ir.is_float(node.dtype):
            dividend, divisor = node.operands
            if divisor.operation != "constant":
                return with_operands(node, [dividend, select(condition, divisor, constant(1, node.dtype))])
        return _under(node, condition) if node.operation == "load" else node

    return value if condition is TRUE else rewritten([value], change)[0]


def _under(element: Node, condition: Node) -> Node:
    address, guard = element.operands
    return load(element.detail, address, indices.all_of([guard, condition]))
