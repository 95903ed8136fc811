"""The sizes that lie between the tuned ones. Each tuned size answers for those down to the next smaller one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from math import isqrt
from typing import TypeAlias

from tvm.ir import Expr, Var

from tunespace.graph.shapes import evaluate

Bounds: TypeAlias = Mapping[Var, tuple[int, int]]
"""The least and the greatest value of each of some variables."""


@dataclass(frozen=True, eq=False)
class SizeRange:
    """Some sizes of a model's dimensions, and what they mean for one call of a function."""

    dimensions: Bounds
    arguments: Mapping[Var, Expr]
    """What the call passes for each of the function's symbols, in terms of the dimensions."""

    @staticmethod
    def up_to(top: Mapping[Var, int], dims: Mapping[str, Sequence[int]], arguments: Mapping[Var, Expr]) -> "SizeRange":
        """The sizes that the tuning point `top` answers for. `dims` has all the tuning points of each dimension."""
        below = {each: [size + 1 for size in dims[each.name] if size < top[each]] for each in top}
        return SizeRange({each: (max(below[each], default=size), size) for each, size in top.items()}, arguments)

    def __str__(self) -> str:
        spans = ((each.name, low, high) for each, (low, high) in self.dimensions.items())
        return "".join(f"@{name}={low}" + f"..{high}" * (low < high) for name, low, high in spans)

    def _values_at(self, sizes: Sequence[int]) -> dict[Var, int]:
        point = dict(zip(self.dimensions, sizes, strict=True))
        return {symbol: evaluate(argument, point) or 0 for symbol, argument in self.arguments.items()}

    @property
    def top(self) -> dict[Var, int]:
        """The values of the function's symbols at the largest sizes."""
        return self._values_at([high for _, high in self.dimensions.values()])

    @property
    def bounds(self) -> Bounds:
        """The bounds of the function's symbols. A formula such as `n % 8` may leave them; no kernel is called then."""
        corners = [self._values_at(corner) for corner in product(*map(set, self.dimensions.values()))]
        return {symbol: (min(each[symbol] for each in corners), top) for symbol, top in self.top.items()}

    @property
    def is_one_size(self) -> bool:
        return all(low == high for low, high in self.bounds.values())

    def ragged(self) -> list[dict[Var, int]]:
        """Values of the symbols to check a kernel at: the smallest, one near the middle, and the largest but one.

        The middle one is even and no multiple of 4, since the others are mostly odd. Where several dimensions vary,
        they do not rise together, so that a kernel cannot mistake one for another.
        """

        def sizes(low: int, high: int, turn: int) -> list[int]:
            rising = [low, min(max((low + high) // 8 * 4 + 2, low), high), high - (high - low > 2)]
            return [rising[(step + turn) % len(rising)] for step in range(len(rising))]

        varying = [each for each, (low, high) in self.dimensions.items() if low < high]
        columns = [
            sizes(*ends, varying.index(each) if each in varying else 0) for each, ends in self.dimensions.items()
        ]
        points = [[low for low, _ in self.dimensions.values()], *zip(*columns, strict=True)]
        found, bounds = map(self._values_at, dict.fromkeys(map(tuple, points))), self.bounds
        return [values for values in found if all(low <= values[each] <= high for each, (low, high) in bounds.items())]

    def halves(self) -> tuple["SizeRange", "SizeRange"]:
        """The range, cut along the dimension whose ends differ by the largest factor."""
        widest, (low, high) = max(self.dimensions.items(), key=lambda pair: pair[1][1] / pair[1][0])
        middle = isqrt(low * high)
        lower, upper = ({**self.dimensions, widest: ends} for ends in ((low, middle), (middle + 1, high)))
        return replace(self, dimensions=lower), replace(self, dimensions=upper)
