"""Find the integer inputs that a function compares with a loop position, as in `j < lengths[b]`.

Such an input says how much of an axis takes part, so a check must draw it from the whole length of that axis.
"""

from dataclasses import dataclass
from typing import Any

import tvm
from tvm import tirx
from tvm.ir import Expr, TensorLoad, Var

from tunespace.kit import ir

_COMPARISONS = (tirx.LT, tirx.LE, tirx.GT, tirx.GE, tirx.EQ, tirx.NE)
_ARITHMETIC = (tirx.Add, tirx.Sub, tirx.Mul, tirx.Min, tirx.Max, tirx.FloorDiv, tirx.Div)


@dataclass(frozen=True)
class _Origins:
    """What a number is computed from."""

    inputs: frozenset[Var] = frozenset()
    """The integer parameters among its operands."""
    positions: int = 0
    """How many positions the longest loop position among its operands runs over, or 0 if there is none."""

    def __or__(self, other: "_Origins") -> "_Origins":
        return _Origins(self.inputs | other.inputs, max(self.positions, other.positions))


def position_ranges(func: tirx.PrimFunc) -> dict[Var, range]:
    """For each integer parameter that is compared with a position, the values that it is worth giving."""
    integers = (parameter for parameter in func.params if ir.dtype_of(parameter).startswith(("int", "uint")))
    known = {parameter: _Origins(frozenset([parameter])) for parameter in integers}
    analyzer, ranges = ir.analyzer_for(func), dict[Var, range]()
    positions = {loop.loop_var for loop in ir.find_all(func, tirx.For)}
    positions |= {axis.var for block in ir.blocks_of(func) for axis in block.iter_vars}
    reduced = {write.source for block in ir.blocks_of(func) if ir.reduced_axes(block) for write in block.writes}

    def origins(*values: Expr) -> _Origins:
        return _origins(values, known, positions, analyzer)

    for node in ir.find_all(func, tirx.BufferStore, tirx.Bind, tirx.Let, *_COMPARISONS):
        if isinstance(node, tirx.Bind | tirx.Let):
            known[node.var] = origins(node.value)
        elif isinstance(node, tirx.BufferStore):
            if node.buffer not in reduced:  # the terms of a sum are no lengths, even if the sum is one
                known[node.buffer] = known.get(node.buffer, _Origins()) | origins(node.value)
        elif (found := origins(node.a, node.b)).positions > 1:
            # An input that must equal a position is a position itself. Any other is a length, and may be the full one.
            first = 0 if isinstance(node, tirx.EQ | tirx.NE) else 1
            values = range(first, first + found.positions)
            for parameter in found.inputs:
                ranges[parameter] = max(ranges.get(parameter, values), values, key=lambda each: each.stop)
    return ranges


def _origins(values: Any, known: dict[Var, _Origins], positions: set[Var], analyzer: tvm.sym.Analyzer) -> _Origins:
    found, pending = _Origins(), list(values)  # a list, since a long expression would overflow Python's stack
    while pending:
        value = pending.pop()
        if _is_position(value, positions):
            bound = analyzer.const_int_bound(value)
            found |= _Origins(positions=min(max(bound.max_value, -bound.min_value) + 1, 2**31 - 1))
        elif isinstance(value, TensorLoad | Var):
            found |= known.get(value if isinstance(value, Var) else value.source, _Origins())
        elif isinstance(value, _ARITHMETIC):
            pending += [value.a, value.b]
        elif isinstance(value, tirx.Cast):
            pending.append(value.value)
        elif isinstance(value, tirx.Select):
            pending += [value.true_value, value.false_value]
        elif ir.is_branch(value):
            pending += list(value.args)[1:]
    return found


def _is_position(value: Expr, positions: set[Var]) -> bool:
    """Whether `value` is an integer that is computed from loop positions and constants alone."""
    if not ir.dtype_of(value).startswith(("int", "uint")) or ir.loads(value):
        return False
    return bool(variables := ir.variables(value)) and positions.issuperset(variables)
