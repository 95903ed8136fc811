"""The body of a kernel, in which each value is computed once, and neighbouring elements move as vectors."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from itertools import count

from tunespace.kit.run_time_sizes import is_at_least
from tunespace.kit.streaming.algebra import indices
from tunespace.kit.streaming.algebra.nodes import FALSE, TRUE, Node, axis, constant, in_order, make, variable
from tunespace.kit.streaming.algebra.values import Tensor
from tunespace.kit.streaming.layouts.accesses import VECTOR_BYTES
from tunespace.kit.streaming.planning.launches import Store
from tunespace.kit.streaming.writing.operations import literal, spelling, type_name

_WORD_BYTES = 4
_LEAST_SHIFTED = 6  # elements for which two vectors and a shift are cheaper than a load of each


class Code:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names: dict[Node, str] = {}
        self._elements: dict[str, tuple[str, int]] = {}
        """The vector and the position that each name of an element stands for."""
        self._guards: dict[str, Node] = {}
        """The condition under which each vector is loaded."""
        self._numbers, self._depth = count(), 1

    def line(self, text: str) -> None:
        self.lines.append("  " * self._depth + text)

    @contextmanager
    def scope(self, opening: str = "") -> Iterator[None]:
        """A block of C++. The values that it computes are forgotten at its end."""
        self.line(f"{opening} {{".lstrip())
        outer, self._depth = dict(self._names), self._depth + 1
        yield
        self._names, self._depth = outer, self._depth - 1
        self.line("}")

    def new_name(self, kind: str) -> str:
        return f"{kind}{next(self._numbers)}"

    def as_axis(self, index: Node, kind: str) -> Node:
        """Compute an index that is never negative, and return a variable for it. That keeps later indices short."""
        if index.low == index.high:
            return index
        text, name = self.value(index), self.new_name(kind)
        self.line(f"const int {name} = {text};")
        return axis(name, index.high + 1)

    def value(self, node: Node) -> str:
        return self.values([node])[0]

    def values(self, roots: Sequence[Node]) -> list[str]:
        """Compute some values, and return their names. All their loads are issued first, so that they overlap."""
        self.load(roots)
        for node in in_order(roots, self._names):
            if node.operation in ("variable", "constant"):
                self._names[node] = node.detail if node.operation == "variable" else literal(node)
                continue
            if node.operation == "Select" and self._choose_vectors(node):
                continue
            text = spelling(node, [self._names[operand] for operand in node.operands])
            self._names[node] = self.new_name("v")
            self.line(f"const {type_name(node.dtype)} {self._names[node]} = {text};")
        return [self._names[root] for root in roots]

    def _choose_vectors(self, choice: Node) -> bool:
        """Choose between two elements by choosing between their vectors. The other elements then share that."""
        condition, chosen, otherwise = (self._names[operand] for operand in choice.operands)
        if chosen not in self._elements:
            return False
        first, position = self._elements[chosen]
        is_padding = choice.operands[2] is constant(0, choice.dtype)
        if is_padding and self._guards.get(first) is choice.operands[0]:  # a load that is not made gives zeros
            self._names[choice] = chosen
            return True
        second, other_position = ("Vector{}", position) if is_padding else self._elements.get(otherwise, ("", -1))
        if position != other_position:
            return False
        vector = variable(f"either_vector({condition}, {first}, {second})", "vector")
        if vector not in self._names:
            self._names[vector] = self.new_name("chosen")
            self.line(f"const auto {self._names[vector]} = {vector.detail};")
        self._name_element(choice, self._names[vector], position)
        return True

    def _name_element(self, node: Node, vector: str, position: int) -> None:
        self._names[node] = f"element<{type_name(node.dtype)}, {position}>({vector})"
        self._elements[self._names[node]] = vector, position

    def load(self, roots: Iterable[Node]) -> None:
        """Issue the loads that some values need, and that are not yet made."""
        runs = defaultdict[tuple[int, Tensor, Node], dict[Node, int]](dict)
        for node in in_order(roots, self._names):
            if node.operation == "load":
                base, offset = indices.base_and_offset(node.operands[0])
                runs[node.load_depth, node.detail, base][node] = offset
        for (_, tensor, base), offsets in sorted(runs.items(), key=lambda run: run[0][0]):
            self._load_run(tensor, base, offsets)

    def _load_run(self, tensor: Tensor, base: Node, offsets: dict[Node, int]) -> None:
        """Load elements whose addresses differ only in a constant."""
        longest = VECTOR_BYTES // tensor.element_bytes
        width, waiting = indices.alignment(base, longest), dict(sorted(offsets.items(), key=lambda pair: pair[1]))
        while waiting:
            first = next(iter(waiting.values()))
            members = {node: offset for node, offset in waiting.items() if offset < first + longest}
            is_shifted = width * tensor.element_bytes < _WORD_BYTES and len(set(members.values())) >= _LEAST_SHIFTED
            start, length = first, longest
            if not is_shifted:
                members = {node: offset for node, offset in members.items() if offset // width == first // width}
                length = 1 << (first ^ max(members.values())).bit_length()
                start = first // length * length
            address = indices.plus(base, start)
            guard = _guard_for(list(members), address, tensor, checks_bounds=not is_shifted)
            is_inside = guard is TRUE and is_at_least(tensor.size, address.high + length)
            size = tensor.size if is_shifted or (tensor.size % length and not is_inside) else 0
            kind, name = "load_shifted" if is_shifted else f"load_vector<{length}>", self.new_name("loaded")
            arguments = ", ".join([tensor.name, str(size), *self.values([address, guard])])
            self.line(f"const auto {name} = {kind}({arguments});")
            self._guards[name] = guard
            for node, offset in members.items():
                self._name_element(node, name, offset - start)
                del waiting[node]

    def store(self, stores: Sequence[Store]) -> None:
        stores = [store for store in stores if store.guard is not FALSE]
        self.load([store.value for store in stores])
        runs = defaultdict[tuple[Tensor, Node, int], dict[int, Store]](dict)
        for store in stores:
            base, offset = indices.base_and_offset(indices.recombined(store.address))
            # Two points share an address only if one of them lies outside its axis, and is guarded off.
            next(run for copy in count() if offset not in (run := runs[store.tensor, base, copy]))[offset] = store
        for (tensor, base, _), waiting in runs.items():
            while waiting:
                start, length = min(waiting), indices.alignment(base, VECTOR_BYTES // tensor.element_bytes)
                while start % length or not all(start + step in waiting for step in range(length)):
                    length //= 2
                self._store_vector(indices.plus(base, start), [waiting.pop(start + step) for step in range(length)])

    def _store_vector(self, address: Node, stores: Sequence[Store]) -> None:
        tensor, guards = stores[0].tensor, [store.guard for store in stores]
        elements = [store.value for store in stores]
        if tensor.dtype in ("float16", "bfloat16") and all(each.operation == "Cast" for each in elements):
            elements = [each.operands[0] for each in elements]  # one instruction rounds two floats and packs them
        place, whole, *texts = self.values([address, indices.all_of(guards), *elements])
        self.line(f"if ({whole}) store_vector({tensor.name} + {place}, {', '.join(texts)});")
        if len(set(guards)) > 1:
            with self.scope("else"):
                for step, (guard, text) in enumerate(zip(self.values(guards), texts, strict=True)):
                    self.line(f"if ({guard}) store_vector({tensor.name} + {place} + {step}, {text});")


def _guard_for(loads: Sequence[Node], address: Node, tensor: Tensor, checks_bounds: bool) -> Node:
    """A condition that holds if any of some loads may run, and under which the vector at `address` is safe."""
    guards = list(dict.fromkeys(node.operands[1] for node in loads))
    if (common := indices.implied_by_each(guards)) in guards or not checks_bounds:
        return common
    if any(node.operation == "position" for node in in_order([address])):  # its bounds hold only under its guard
        return reduce(lambda a, b: make("Or", "bool", [a, b]), guards)
    return indices.all_of([common, indices.within(address, tensor.size)])
