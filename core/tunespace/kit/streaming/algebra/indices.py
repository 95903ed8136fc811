"""Arithmetic on indices, and comparisons of them.

An index is a constant plus multiples of *atoms*: axes, quotients, remainders, and positions that come from data.
Bounds and common factors cancel what they can. With `i = 8 * v + 3`, for example, `i // 64` becomes `v // 8`, so the
eight elements of a vector share one division.

Any of the numbers may be a run-time size. A simplification is then made only if it holds for the whole range.
"""

from collections.abc import Iterable, Sequence

from tunespace.kit.run_time_sizes import common_divisor, constant_term, greater, is_at_least, largest, lesser
from tunespace.kit.streaming.algebra.nodes import FALSE, INDEX, TRUE, Node, make

Terms = dict[Node, int]
"""The factor of each atom."""


def terms_of(index: Node) -> tuple[Terms, int]:
    """The atoms of an index with their factors, and its constant."""
    if index.operation != "sum":
        return {index: 1}, 0
    factors, offset = index.detail
    return dict(zip(index.operands, factors, strict=True)), offset


def linear(parts: Iterable[tuple[Node, int]], offset: int = 0) -> Node:
    """The sum of some indices, each times its factor, and `offset`."""
    terms: Terms = {}
    for index, scale in parts:
        inner, constant = terms_of(index)
        offset += constant * scale
        for atom, factor in inner.items():
            terms[atom] = terms.get(atom, 0) + factor * scale
    offset += sum(atom.low * factor for atom, factor in terms.items() if atom.low == atom.high)
    atoms = sorted((atom for atom in terms if terms[atom] and atom.low != atom.high), key=lambda atom: atom.key)
    factors = tuple(terms[atom] for atom in atoms)
    if (factors, offset) == ((1,), 0):
        return atoms[0]
    ends = [(atom.low * terms[atom], atom.high * terms[atom])[:: 1 if terms[atom] >= 0 else -1] for atom in atoms]
    low, high = (offset + sum(pair[side] for pair in ends) for side in (0, 1))
    return make("sum", INDEX, atoms, (factors, offset), low, high)


def number(value: int) -> Node:
    return linear((), value)


def plus(index: Node, offset: int) -> Node:
    return linear([(index, 1)], offset)


def base_and_offset(index: Node) -> tuple[Node, int]:
    """An index without its constant, and that constant. Whatever depends on a run-time size stays in the first."""
    terms, offset = terms_of(index)
    return linear(terms.items(), offset - constant_term(offset)), constant_term(offset)


def _is_below(index: Node, limit: int) -> bool:
    return is_at_least(limit - 1, index.high)


def _common_unit(a: int, b: int) -> int:
    """A large factor of two numbers, of which only the second may be 0. It may be a run-time size."""
    return abs(a) if b % a == 0 else b if a % b == 0 else common_divisor(a, b)


def _in_units(index: Node, unit: int) -> tuple[Node, Node]:
    """Two indices `whole` and `rest`, such that `index = whole * unit + rest`."""
    terms, offset = terms_of(index)
    whole = [(atom, factor // unit) for atom, factor in terms.items() if factor % unit == 0]
    rest = linear([(atom, factor) for atom, factor in terms.items() if factor % unit], offset)
    carried = rest.low // unit
    return linear(whole, carried), plus(rest, -carried * unit)


def _largest_unit(index: Node, multiple: int) -> tuple[int, Node, Node]:
    """The largest factor of `multiple` by which `index` divides with no work, with that quotient and remainder."""
    units = dict.fromkeys(_common_unit(factor, multiple) for factor in terms_of(index)[0].values())
    for unit in sorted((unit for unit in units if unit != 1), key=largest, reverse=True):
        whole, rest = _in_units(index, unit)
        if _is_below(rest, unit):
            return unit, whole, rest
    return 1, index, number(0)


def quotient(index: Node, divisor: int) -> Node:
    """`index // divisor`, for a positive divisor."""
    whole, rest = _in_units(index, divisor)
    if _is_below(rest, divisor):
        return whole
    unit, coarse, _ = _largest_unit(rest, divisor)
    if unit != 1:
        part = quotient(coarse, divisor // unit)
    elif rest.operation == "quotient":
        part = quotient(rest.operands[0], rest.detail * divisor)
    elif rest.operation == "remainder" and rest.detail % divisor == 0:
        part = remainder(quotient(rest.operands[0], divisor), rest.detail // divisor)
    else:
        part = make("quotient", INDEX, [rest], divisor, 0, rest.high // divisor)
    return linear([(whole, 1), (part, 1)])


def remainder(index: Node, divisor: int) -> Node:
    """`index % divisor`, for a positive divisor."""
    _, rest = _in_units(index, divisor)
    if _is_below(rest, divisor):
        return rest
    unit, coarse, fine = _largest_unit(rest, divisor)
    if unit != 1:
        return linear([(remainder(coarse, divisor // unit), unit), (fine, 1)])
    if rest.operation == "remainder" and rest.detail % divisor == 0:
        return remainder(rest.operands[0], divisor)
    return make("remainder", INDEX, [rest], divisor, 0, divisor - 1)


def digits(index: Node, extents: Sequence[int]) -> list[Node]:
    """The coordinates of a flat position, the slowest first. The first is not wrapped around."""
    found, place = [], 1
    for extent in reversed(extents[1:]):
        found.append(remainder(quotient(index, place), extent))
        place *= extent
    return [quotient(index, place), *reversed(found)][: len(extents)]


def flattened(coordinates: Sequence[Node], extents: Sequence[int]) -> Node:
    """The flat position of some coordinates, the slowest first."""
    parts, place = [], 1
    for coordinate, extent in zip(reversed(coordinates), reversed(extents), strict=True):
        parts.append((coordinate, place))
        place *= extent
    return linear(parts)


def alignment(index: Node, most: int) -> int:
    """The largest factor of `most` that divides all of an index except its constant."""
    terms, offset = terms_of(index)
    return common_divisor(most, *terms.values(), offset - constant_term(offset))


def recombined(index: Node) -> Node:
    """An address in which quotients and remainders cancel where they can, as in `i // 8 * 8 + i % 8`."""

    def merit(candidate: Node) -> tuple[int, int]:
        return alignment(candidate, 16), -len(terms_of(candidate)[0])

    for atom, factor in terms_of(index)[0].items():
        if atom.operation == "remainder":
            whole, divisor = atom.operands[0], atom.detail
            other = linear(
                [(index, 1), (atom, -factor), (whole, factor), (quotient(whole, divisor), -factor * divisor)]
            )
            if merit(other) > merit(index):
                return recombined(other)
    return index


def position(value: Node, extent: int) -> Node:
    """An integer from data, as a coordinate. It lies within `extent` wherever the load that uses it is made."""
    return value if value.dtype == INDEX else make("position", INDEX, [value], high=extent - 1)


def extreme(operation: str, a: Node, b: Node) -> Node:
    """The `Min` or the `Max` of two indices."""
    gap, pick = linear([(a, 1), (b, -1)]), lesser if operation == "Min" else greater
    if (a_is_greater := is_at_least(gap.low, 0)) or _is_below(gap, 1):
        return a if a_is_greater == (operation == "Max") else b
    return make(operation, INDEX, [a, b], None, pick(a.low, b.low), pick(a.high, b.high))


def unclamped(index: Node) -> Node:
    """An index as it is away from the ends of its axes, where no constant bounds it."""

    def inner(atom: Node) -> Node:
        moving = [operand for operand in atom.operands if operand.low != operand.high]
        return unclamped(moving[0]) if atom.operation in ("Min", "Max") and len(moving) == 1 else atom

    terms, offset = terms_of(index)
    return linear([(inner(atom), factor) for atom, factor in terms.items()], offset)


def nonnegative(index: Node) -> Node:
    """The condition `index >= 0`."""
    if (holds := is_at_least(index.low, 0)) or _is_below(index, 0):
        return TRUE if holds else FALSE
    unit, coarse, _ = _largest_unit(index, 0)
    return nonnegative(coarse) if unit != 1 else make("nonnegative", "bool", [index])


def below(index: Node, limit: int) -> Node:
    return nonnegative(linear([(index, -1)], limit - 1))


def within(index: Node, extent: int) -> Node:
    return all_of([nonnegative(index), below(index, extent)])


def conjuncts(condition: Node) -> tuple[Node, ...]:
    return condition.operands if condition.operation == "all" else () if condition is TRUE else (condition,)


def _thresholds(conditions: Iterable[Node]) -> dict[Node, int | None]:
    """The strictest constant that each sum of atoms is compared with. Any other condition is listed with None."""
    found: dict[Node, int | None] = {}
    for condition in conditions:
        if condition.operation == "nonnegative":
            atoms, offset = base_and_offset(condition.operands[0])
            earlier = found.get(atoms)
            found[atoms] = offset if earlier is None else min(offset, earlier)
        else:
            found[condition] = None
    return found


def _conjunction(thresholds: dict[Node, int | None]) -> Node:
    tests = {part if offset is None else nonnegative(plus(part, offset)) for part, offset in thresholds.items()}
    parts = sorted(tests - {TRUE}, key=lambda test: test.key)
    return FALSE if FALSE in parts else make("all", "bool", parts) if len(parts) > 1 else parts[0] if parts else TRUE


def all_of(conditions: Iterable[Node]) -> Node:
    parts = [part for condition in conditions for part in conjuncts(condition)]
    return parts[0] if len(parts) == 1 else _conjunction(_thresholds(parts))


def implied_by_each(conditions: Iterable[Node]) -> Node:
    """A simple condition that holds wherever any of the given ones does, and perhaps elsewhere."""
    first, *others = (_thresholds(conjuncts(condition)) for condition in dict.fromkeys(conditions))
    common = {part: offset for part, offset in first.items() if all(part in other for other in others)}
    for part, offset in common.items():
        if offset is not None:
            common[part] = max([offset, *(other[part] or 0 for other in others)])
    return _conjunction(common)
