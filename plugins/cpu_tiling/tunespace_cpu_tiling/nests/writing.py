"""Write a nest, or one block of it, in TVM's IR builder."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import tvm.tirx.script.builder as T
from tvm import tirx
from tvm.ir import Expr, Var

from tunespace.api import Target
from tunespace.kit import Axis
from tunespace_cpu_tiling.nests.conditions import borders_of, tested_at
from tunespace_cpu_tiling.nests.elementwise import write_elementwise
from tunespace_cpu_tiling.nests.nest import ZERO, Nest, new_axis
from tunespace_cpu_tiling.nests.reductions import write_reduction
from tunespace_cpu_tiling.nests.vectors import is_near, lanes_for


@dataclass(frozen=True)
class Span:
    """The part of an axis that a task covers."""

    axis: Axis
    length: int
    start: Var
    starts: Sequence[int]
    """All the values that `start` can have, if the axis has a fixed extent."""


def write_nest(nest: Nest, target: Target, vectors: int = 1) -> None:
    """`vectors` is how many vectors of totals a reduction has in flight."""
    nest = nest.merged()
    with target.tvm:  # the instructions that load a vector depend on it
        if nest.terms:
            write_reduction(nest, lanes_for(nest, target), vectors)
            return
        value = nest.value if nest.fold is None else nest.fold.combine(nest.fold.start, nest.value)
        write_elementwise(replace(nest, axes=nest.axes or (new_axis(1),), value=value), lanes_for(nest, target))


def write_span(nest: Nest, span: Span, target: Target, vectors: int = 1) -> None:
    """Write the part of a nest that lies in a span.

    If vectors may run along the span's axis, each of the few spans that hold a border gets code of its own, where
    the border's place is known. In the others, a branch is taken by all lanes or by none.
    """
    inner = new_axis(span.length)

    def write(value: Expr, start: Expr) -> None:
        part = replace(nest, value=value).with_axis(span.axis, (inner,), start + inner.var)
        write_nest(part.substituted({span.start: start}), target, vectors)

    def write_cases(special: Sequence[int]) -> None:
        if not special:
            write(tested_at(nest.value, span.axis, span.start), span.start)
            return
        with T.If(tirx.EQ(span.start, ZERO + special[0])):
            with T.Then():
                write(nest.value, ZERO + special[0])
            with T.Else():
                write_cases(special[1:])

    borders = borders_of(nest.value, span.axis)
    if borders and any(stride and is_near(stride) for stride in nest.strides[span.axis]):
        write_cases([start for start in span.starts if any(start < each < start + span.length for each in borders)])
    else:
        write(nest.value, span.start)
