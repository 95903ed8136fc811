"""Where a launch reads and writes, in the terms that choosing a layout needs."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from tunespace.kit.run_time_sizes import largest
from tunespace.kit.streaming.algebra import indices
from tunespace.kit.streaming.algebra.nodes import Node, loads_in
from tunespace.kit.streaming.algebra.values import Tensor
from tunespace.kit.streaming.planning.axes import Axes, in_memory_order, strides_in
from tunespace.kit.streaming.planning.launches import Launch, Pass
from tunespace.kit.streaming.planning.stages import size_of

VECTOR_BYTES = 16


@dataclass(frozen=True, eq=False)
class Access:
    tensor: Tensor
    address: Node
    is_store: bool

    @cached_property
    def unclamped(self) -> "Access":
        """The access as it is away from the ends of its axes."""
        return replace(self, address=indices.unclamped(self.address))

    @cached_property
    def strides(self) -> dict[Node, float]:
        return strides_in(self.address)

    @cached_property
    def even_strides(self) -> dict[Node, int]:
        """The strides of the axes that move the address by exactly that much at every step."""
        terms = indices.terms_of(self.address)[0]
        uneven = {each for atom in terms if atom.operation != "variable" for each in atom.variables}
        return {atom: factor for atom, factor in terms.items() if atom.operation == "variable" and atom not in uneven}

    @cached_property
    def points(self) -> int:
        return largest(size_of(list(self.strides)))

    @cached_property
    def bytes(self) -> int:
        return min(self.points, largest(self.tensor.size)) * self.tensor.element_bytes


@lru_cache(maxsize=256)
def accesses_of(work: Pass) -> list[Access]:
    loads = dict.fromkeys((node.detail, node.operands[0]) for node in loads_in(work.expressions))
    return [
        *(Access(store.tensor, store.address, True) for store in work.stores),
        *(Access(*each, False) for each in loads),
    ]


@lru_cache(maxsize=64)
def largest_first(launch: Launch) -> list[Access]:
    """A launch's accesses, from the one with most points. Among equals a store is first: order helps it most."""
    accesses = [access for each in launch.passes for access in accesses_of(each)]
    return sorted(accesses, key=lambda access: (-access.points, not access.is_store))


@lru_cache(maxsize=64)
def axis_order(launch: Launch, by_stores: bool) -> Axes:
    """A launch's axes from the slowest to the fastest, as its largest access has them, or else its largest store."""
    accesses = sorted(largest_first(launch), key=lambda access: by_stores and not access.is_store)
    return in_memory_order(launch.axes, [access.address for access in accesses])


@lru_cache(maxsize=64)
def bytes_moved(launch: Launch) -> int:
    sums: dict[Tensor, dict[Node, int]] = {}
    for access in largest_first(launch):
        sums.setdefault(access.tensor, {})[access.address] = access.bytes
    return sum(min(sum(each.values()), largest(tensor.size) * tensor.element_bytes) for tensor, each in sums.items())
