"""C++ for the values of a product's axes at a batch, a row of a tile and a position along K."""

from math import prod

from tunespace.kit import Axes, Axis, Linear, place_values
from tunespace_hopper_wgmma.boxes import Boxes
from tunespace_hopper_wgmma.product import ByPhase
from tunespace_hopper_wgmma.shape import KernelShape
from tunespace_hopper_wgmma.spans import Spans

Declarations = list[tuple[str, str]]
"""Names of variables, each with its value."""


def digit(index: str, place: int, base: int | None) -> str:
    """One digit of an index that runs over several axes. The outermost may be given no `base`, and then overflows."""
    return f"unsigned({index}) / {place}" + ("" if base is None else f" % {base}")


def linear_text(index: Linear, axes: Axes, variable: str) -> str:
    """The part of `index` that `axes` give, where `variable` runs over them all."""
    places = zip(axes, place_values([axis.extent for axis in axes]), strict=True)
    terms = [f"int({digit(variable, place, axis.extent)}) * ({index[axis]})" for axis, place in places if index[axis]]
    return " + ".join(reversed(terms)) or "0"


class Places:
    def __init__(self, config: KernelShape) -> None:
        self._product = product = config.form.product
        self._rows, self._depth = config.rows, config.form.depth
        self._covered = config.units[0] * config.cluster_m * config.tile_m
        axes = (*product.batch, *product.starts, *product.m, *product.n, *product.k)
        self._names = {axis: f"a{number}" for number, axis in enumerate(axes)}
        self.m, self.k = self._in_boxes(self._rows, "row"), self._in_boxes(self._depth, "k")
        places = zip(product.batch, place_values([axis.extent for axis in product.batch]), strict=True)
        self.batch = [(self._names[axis], digit("batch", place, axis.extent)) for axis, place in places]
        self.batch += [(self._names[axis], self._by_phase(start)) for axis, start in product.starts.items()]

    def n(self, variable: str) -> Declarations:
        return [(self._names[self._product.n[0]], variable)]

    def coordinates(self, spans: Spans) -> str:
        return ", ".join(self._text(span.index) for span in spans.each)

    @property
    def row(self) -> str:
        axes = self._product.m
        return self._text(Linear(dict(zip(axes, place_values([axis.extent for axis in axes]), strict=True)), 0))

    @property
    def has_row(self) -> str:
        rows = self._rows
        tests = [f"{digit('row', 1, rows.capacity)} < {rows.size}"] if rows.size < rows.capacity else []
        for axis, side in zip(rows.axes, rows.sides, strict=True):
            overflows = axis is rows.axes[0] and self._covered != rows.count * rows.capacity
            if axis.extent % side or overflows or axis in self._product.limits:
                tests.append(f"{self._names[axis]} < {self._extent(axis)}")
        return " && ".join(tests) or "true"

    @property
    def has_tap(self) -> str:
        return " && ".join(f"{self._names[axis]} < {self._extent(axis)}" for axis in self._uneven_taps) or "true"

    @property
    def steps(self) -> str:
        for_each_tap = self._depth.count // prod(axis.extent for axis in self._uneven_taps)
        return " * ".join([str(for_each_tap), *map(self._extent, self._uneven_taps)])

    @property
    def _uneven_taps(self) -> list[Axis]:
        return [axis for axis in self._product.k if axis in self._product.limits]

    def _extent(self, axis: Axis) -> str:
        return self._by_phase(self._product.limits[axis]) if axis in self._product.limits else str(axis.extent)

    def _by_phase(self, value: ByPhase) -> str:
        *others, last = value.numbers
        name = self._names[value.phase]
        return f"({''.join(f'{name} == {phase} ? {number} : ' for phase, number in enumerate(others))}{last})"

    def _in_boxes(self, boxes: Boxes, position: str) -> Declarations:
        if len(boxes.axes) == 1:
            return [(self._names[boxes.axes[0]], position)]
        inside, declarations = digit(position, 1, boxes.capacity), []
        places = zip(place_values(boxes.counts), place_values(boxes.sides), strict=True)
        for axis, side, count, (box_place, place) in zip(boxes.axes, boxes.sides, boxes.counts, places, strict=True):
            box = digit(position, boxes.capacity * box_place, None if axis is boxes.axes[0] else count)
            declarations.append((self._names[axis], f"{box} * {side} + {digit(inside, place, side)}"))
        return declarations

    def _text(self, index: Linear) -> str:
        terms = [f"{self._names[axis]} * ({factor})" for axis, factor in index.factors.items() if factor]
        return " + ".join([*terms, f"({index.offset})"])
