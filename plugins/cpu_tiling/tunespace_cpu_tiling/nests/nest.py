"""One loop nest over flat buffers, and the ways to change its axes."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import permutations

import tvm
from tvm import tirx
from tvm.ir import Expr, TensorLoad, Var
from tvm_ffi import StructuralKey, structural_map

from tunespace.kit import Axes, Axis, ir, largest, size_of

COMPARISONS = (tirx.LT, tirx.LE, tirx.GT, tirx.GE, tirx.EQ, tirx.NE)
ZERO = tirx.const(0, "int32")


@dataclass(frozen=True, eq=False)
class Fold:
    """How a reduction combines its terms. They may come in any order, and `start` may be used any number of times."""

    combine: Callable[[Expr, Expr], Expr]
    start: Expr


@dataclass(frozen=True, eq=False)
class Slide:
    """A window's taps along one dimension. The image is read at `output * stride + tap * dilation`."""

    output: Axis
    stride: int
    tap: Axis
    dilation: int


@dataclass(frozen=True, eq=False)
class Nest:
    """`buffer[offset] = value` at each point of `axes`. A reduction first folds `value` over all points of `terms`.

    Every buffer has one dimension, and every index has 32 bits. Any other variable belongs to the loops around.
    """

    axes: Axes
    buffer: Var
    offset: Expr
    value: Expr
    terms: Axes = ()
    fold: Fold | None = None
    slides: tuple[Slide, ...] = ()

    @property
    def work(self) -> int:
        return largest(size_of(self.axes + self.terms))

    @cached_property
    def accesses(self) -> list[tuple[Var, Expr]]:
        """The buffer and the offset of the store, and then those of each distinct load."""
        return [(self.buffer, self.offset), *((load.source, load.indices[0]) for load in distinct_loads(self.value))]

    @cached_property
    def strides(self) -> dict[Axis, list[int | None]]:
        """How far each of `accesses` moves for a step along each axis."""
        return {axis: [stride_of(offset, axis) for _, offset in self.accesses] for axis in self.axes + self.terms}

    def substituted(self, values: Mapping[Var, Expr]) -> "Nest":
        """The nest with other expressions for some variables, or other buffers for some buffers."""
        buffer, offset, value = ir.substitute([self.buffer, self.offset, self.value], values)
        return replace(self, buffer=buffer, offset=offset, value=value)

    def with_axis(self, old: Axis, new: Axes, value: Expr) -> "Nest":
        """The nest with the axes `new` in the place of `old`, which has the given value in terms of them."""

        def renewed(axes: Axes) -> Axes:
            return tuple(each for axis in axes for each in (new if axis is old else (axis,)))

        slides = tuple(slide for slide in self.slides if old not in (slide.output, slide.tap))
        changed = self.substituted({old.var: value})
        return replace(changed, axes=renewed(self.axes), terms=renewed(self.terms), slides=slides)

    def merged(self) -> "Nest":
        """The nest without axes of extent 1, and with one axis for any two that every access walks as one."""
        for axis in (axis for axis in self.axes + self.terms if axis.extent == 1):
            return self.with_axis(axis, (), ZERO).merged()
        sliding = {axis for slide in self.slides for axis in (slide.output, slide.tap)}
        for outer, inner in (*permutations(self.axes, 2), *permutations(self.terms, 2)):
            strides = zip(self.strides[outer], self.strides[inner], strict=True)
            if sliding & {outer, inner} or any(step is None or jump != step * inner.extent for jump, step in strides):
                continue
            if move_together(self.value, outer, inner.extent, inner, 1):
                both = new_axis(outer.extent * inner.extent)
                return self.with_axis(outer, (), ZERO).with_axis(inner, (both,), both.var).merged()
        return self


def new_axis(extent: int) -> Axis:
    return Axis(Var("i", "int32"), extent)


def new_buffer(size: int, dtype: str) -> Var:
    """A flat buffer that stands for memory until a kernel is written."""
    return tirx.decl_buffer([ir.expression_of(size)], dtype, "flat", layout=None)


def key_of(value: Expr) -> Hashable:
    """A dictionary key that is equal for expressions that are written alike."""
    return StructuralKey(value)  # type: ignore[call-arg]


def distinct_loads(value: Expr) -> list[TensorLoad]:
    return list({key_of(load): load for load in ir.loads([value])}.values())


def stride_of(index: Expr, axis: Axis) -> int | None:
    """How far an index moves for one step along an axis, or None if that is not always the same number."""
    terms = tvm.sym.detect_linear_equation(index, [axis.var])
    return ir.constant(terms[0]) if terms else None


def move_together(value: Expr, first: Axis, first_step: int, second: Axis, second_step: int) -> bool:
    """Whether `value` depends on two axes only through `first * first_step + second * second_step`."""

    def follows(index: Expr) -> bool:
        along_first, along_second = stride_of(index, first), stride_of(index, second)
        return (
            along_first is not None
            and along_second is not None
            and (along_first * second_step == along_second * first_step)
        )

    def without_load(load: TensorLoad) -> Expr:
        return Var("loaded", ir.dtype_of(load)) if follows(load.indices[0]) else load

    def without_test(test: Expr) -> Expr:
        return Var("truth", "bool") if ir.dtype_of(test.a) == "int32" and follows(test.a - test.b) else test

    rest = structural_map([value], [(TensorLoad, without_load), (COMPARISONS, without_test)])
    return not {first.var, second.var} & set(ir.variables(rest))
