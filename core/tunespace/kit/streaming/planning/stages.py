"""A function as stages: its reductions, scans and outputs, with every other block inlined into them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod

from tvm import s_tir, tirx
from tvm.ir import Var

from tunespace.kit import ir
from tunespace.kit.cuda import Unsupported
from tunespace.kit.run_time_sizes import greater, is_at_least, largest, lesser
from tunespace.kit.streaming.algebra import folds, indices
from tunespace.kit.streaming.algebra.nodes import Node, axis, variable
from tunespace.kit.streaming.algebra.values import Tensor, apply, cast, is_narrow_float, load, substituted
from tunespace.kit.streaming.planning.expressions import LARGEST_INDEX, Reader

Element = Callable[[Sequence[Node]], Node]
"""Gives a buffer's value at some coordinates."""


@dataclass(frozen=True)
class Stage:
    """Writes `value` to `tensor[address]` for each point of `axes`, after combining it over `reduced`, if any.

    A scan writes the running total at each point of `reduced` too.
    """

    axes: tuple[Node, ...]
    tensor: Tensor
    address: Node
    value: Node
    reduced: tuple[Node, ...] = ()
    combine: str = ""
    is_scan: bool = False


def size_of(axes: Sequence[Node]) -> int:
    return prod(each.extent for each in axes)


def flat_position(axes: Sequence[Node]) -> Node:
    return indices.flattened(axes, [each.extent for each in axes])


def parameter_name(position: int) -> str:
    return f"parameter{position}"


def read_stages(func: tirx.PrimFunc) -> list[Stage]:
    """The stages in order. Raises Unsupported for a function that they cannot describe exactly."""
    function = _Function(func)
    for nest in ir.statements(func.body.block.body):
        function.add(_whole_block(nest))
    return function.stages


def _whole_block(nest: tirx.Stmt) -> s_tir.SBlock:
    """The block of a loop nest, which must run it once for each point of its axes."""
    loops = {}
    while isinstance(nest, tirx.For) and ir.constant(nest.min) == 0 and nest.step is None:
        loops[nest.loop_var], nest = ir.constant(nest.extent), nest.body
    if not isinstance(nest, s_tir.SBlockRealize) or ir.constant(nest.predicate) != 1 or nest.block.match_buffers:
        raise Unsupported("loops that are not one plain nest around each block")
    for each, value in zip(nest.block.iter_vars, nest.iter_values, strict=True):
        extent = 1 if ir.constant(value) == 0 else loops.pop(value, None)
        is_plain = each.iter_type in (each.DataPar, each.CommReduce) and ir.constant(each.dom.min) == 0
        if not is_plain or extent is None or extent != ir.constant(each.dom.extent):
            raise Unsupported("a block that does not run once for each point of its axes")
    if set(loops.values()) - {1}:
        raise Unsupported("a block that does not run once for each point of its axes")
    return nest.block


class _Function:
    def __init__(self, func: tirx.PrimFunc) -> None:
        self.stages: list[Stage] = []
        self._scalars: dict[Var, Node] = {}
        self._tensors: dict[Var, Tensor] = {}
        self._elements: dict[Var, Element] = {}
        self._written: set[Var] = set()
        outputs = {store.buffer for store in ir.find_all(func.body, tirx.BufferStore)}
        for position, parameter in enumerate(func.params):
            name, dtype = parameter_name(position), ir.dtype_of(parameter)
            if not ir.is_buffer(parameter):
                self._scalars[parameter] = variable(name, dtype)
                continue
            tensor = self._tensors[parameter] = Tensor(name, dtype, ir.shape_of(parameter))
            if parameter.strides or not ir.is_zero(parameter.elem_offset) or tensor.size > LARGEST_INDEX:
                raise Unsupported(f"a tensor with strides, an offset or more than {LARGEST_INDEX} elements")
            if parameter not in outputs:
                self._elements[parameter] = lambda at, tensor=tensor: load(tensor, indices.flattened(at, tensor.shape))  # type: ignore[misc]

    def _element(self, own: dict[Var, Element], buffer: Var, at: Sequence[Node]) -> Node:
        if (element := own.get(buffer) or self._elements.get(buffer)) is None:
            raise Unsupported("a block that reads a tensor before it is written")
        return element(at)

    def add(self, block: s_tir.SBlock) -> None:
        axes = {each.var: axis(f"axis{n}", ir.integer(each.dom.extent)) for n, each in enumerate(block.iter_vars)}
        kept, reduced = (
            tuple(axes[each.var] for each in group if axes[each.var].extent != 1)
            for group in (ir.spatial_axes(block), ir.reduced_axes(block))
        )
        if max(largest(size_of(kept)), largest(size_of(reduced))) > LARGEST_INDEX:
            raise Unsupported(f"a block with more than {LARGEST_INDEX} points")
        variables = self._scalars | {var: indices.plus(each, 0) for var, each in axes.items()}
        if isinstance(block.body, tirx.For):
            self._add_scan(block, kept, variables)
            return
        if not isinstance(store := block.body, tirx.BufferStore):
            raise Unsupported("a block that is more than one store")
        reader = Reader(variables, partial(self._element, {}))
        at = reader.coordinates(store.buffer, store.indices)
        if ir.reduced_axes(block):
            value = self._reduction(block, variables, at, kept, reduced)
        elif block.init is None:
            value = reader.value(store.value)
        else:
            raise Unsupported("a block that has a start but no reduction")
        self._elements[store.buffer] = partial(_written_element, value, at, kept, ir.shape_of(store.buffer))
        self._claim(store.buffer)
        if (tensor := self._tensors.get(store.buffer)) is not None:
            self.stages.append(Stage(kept, tensor, indices.recombined(indices.flattened(at, tensor.shape)), value))

    def _claim(self, buffer: Var) -> None:
        if buffer in self._written:
            raise Unsupported("a tensor that two blocks write")
        self._written.add(buffer)

    def _reduction(
        self,
        block: s_tir.SBlock,
        variables: dict[Var, Node],
        at: list[Node],
        kept: tuple[Node, ...],
        reduced: tuple[Node, ...],
    ) -> Node:
        """Add the stage of a reduction, and return its result at a point of `kept`."""
        store, init, dtype = block.body, block.init, ir.dtype_of(block.body.buffer)
        combine = {"And": "Min", "Or": "Max"}.get(name := type(store.value).__name__, name)
        if combine not in ("Add", "Mul", "Max", "Min") or not isinstance(init, tirx.BufferStore):
            raise Unsupported("a reduction that is no sum, product, maximum or minimum from a start of its own")
        reader, total = Reader(variables, partial(self._element, {})), variable("total", dtype)
        own = Reader(
            variables, lambda buffer, place: total if (buffer.same_as(store.buffer) and place == at) else start
        )
        start = reader.value(init.value)
        is_own_start = init.buffer.same_as(store.buffer) and reader.coordinates(init.buffer, init.indices) == at
        if not is_own_start or own.value(store.value.a) is not total:
            raise Unsupported("a reduction that does not combine its own total with a term")
        if any(node.variables.intersection(reduced) for node in (start, *at)):
            raise Unsupported("a reduction whose start or place depends on its terms' position")
        wide = "float32" if is_narrow_float(dtype) else "int32" if ir.bytes_of(dtype) < 4 else dtype
        term, start = cast(reader.value(store.value.b), wide), cast(start, wide)
        if not reduced:
            return cast(apply(combine, start, term), dtype)
        floats = folds.behind_order_key(term) if combine == "Max" else None
        inner, term = floats or (combine, term)
        tensor = Tensor(f"scratch{len(self.stages)}", term.dtype, (size_of(kept),))
        self.stages.append(Stage(kept, tensor, flat_position(kept), term, reduced, inner))
        result = load(tensor, flat_position(kept))
        result = folds.order_key(result, inner) if floats else result
        return cast(apply(combine, start, result), dtype)

    def _add_scan(self, block: s_tir.SBlock, kept: tuple[Node, ...], variables: dict[Var, Node]) -> None:
        """Recognise `for k: total = term if k == 0 else combine(total, term); out[k] = total`."""
        loop, steps = block.body, ir.statements(block.body.body)
        is_shaped = len(steps) == 2 and all(isinstance(step, tirx.BufferStore) for step in steps)
        if not is_shaped or ir.reduced_axes(block) or block.init is not None or len(block.alloc_buffers) != 1:
            raise Unsupported("a block whose steps depend on each other, and which is no scan")
        (update, store), (local,), length = steps, block.alloc_buffers, ir.constant(loop.extent)
        is_counted = length is not None and length > 1 and ir.constant(loop.min) == 0 and loop.step is None
        if not is_counted or ir.shape_of(local) != (1,) or not update.buffer.same_as(local):
            raise Unsupported("a block whose steps depend on each other, and which is no scan")
        column, total = axis("step", length or 0), variable("total", ir.dtype_of(local))
        reader = Reader(variables | {loop.loop_var: column}, partial(self._element, {local: lambda _: total}))
        running, tensor = reader.value(update.value), self._tensors.get(store.buffer)
        # At the first step the update is the bare term. At the others, that term is combined with the total.
        later = axis("later", column.extent - 1)
        term = reader.value(update.value.args[1]) if ir.is_branch(update.value) else total
        step, later_term = substituted([running, term], {column: indices.plus(later, 1)})
        first, first_term = substituted([running, term], {column: indices.number(0)})
        combine = folds.combination_in(step, total, later_term)
        value, at = reader.value(store.value), reader.coordinates(store.buffer, store.indices)
        is_plain = first is first_term and total not in term.variables and value is cast(total, value.dtype)
        if combine is None or tensor is None or not is_plain or is_narrow_float(total.dtype):
            raise Unsupported("a block whose steps depend on each other, and which is no scan")
        self._claim(store.buffer)
        term = cast(term, "int32") if ir.bytes_of(term.dtype) < 4 else term
        self.stages.append(Stage(kept, tensor, indices.flattened(at, tensor.shape), term, (column,), combine, True))


def _written_element(
    value: Node, written_at: list[Node], axes: tuple[Node, ...], shape: tuple[int, ...], at: Sequence[Node]
) -> Node:
    """Inline a block: the value that it stores at `at`."""
    places: dict[Node, Node] = {}
    for written, size, place in zip(written_at, shape, at, strict=True):
        terms, offset = indices.terms_of(written)
        is_axis = all(atom in axes and atom not in places and factor == 1 for atom, factor in terms.items())
        first, last = greater(place.low, 0), lesser(place.high, size - 1)
        is_covered = is_at_least(first, written.low) and is_at_least(written.high, last)
        if len(terms) > 1 or not is_axis or not is_covered:
            raise Unsupported("a block that reads what another writes in part, or at computed places")
        places |= dict.fromkeys(terms, indices.plus(place, -offset))
    if len(places) < len(axes):
        raise Unsupported("a block that writes one element several times")
    return substituted([value], places)[0]
