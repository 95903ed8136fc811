"""Find the runs of nests that one task can compute together, because they read only their own rows of one another."""

from collections.abc import Sequence
from dataclasses import dataclass

from tvm.ir import Expr, Var

from tunespace.kit import Axes, Axis, analyzer_over, ir, largest, size_of
from tunespace_cpu_tiling.nests.nest import Nest

_MOST_GROWTH = 4  # a small nest should not decide how a much larger one is cut into tasks


@dataclass(frozen=True)
class Group:
    nests: tuple[Nest, ...]
    shared: Axes
    """Axes that every nest has. At any point of them, a nest reads only what the others wrote at that point."""

    @property
    def work(self) -> int:
        """The iterations of the largest nest. Those of a window count once for all its taps."""
        return max(largest(size_of(nest.axes)) if nest.slides else nest.work for nest in self.nests)

    def nearest_stride(self, axis: Axis) -> int:
        """The smallest step in memory that an axis takes in a large tensor, which tells how far inside it belongs."""
        moves = [
            (largest(*ir.shape_of(buffer)), largest(abs(stride)))
            for nest in self.nests
            for (buffer, _), stride in zip(nest.accesses, nest.strides[axis], strict=True)
            if stride
        ]
        most = max(size for size, _ in moves)
        return min(stride for size, stride in moves if size * _MOST_GROWTH**2 > most * 2)


def grouped(nests: Sequence[Nest], cores: int) -> list[Group]:
    groups: list[Group] = []
    for nest in nests:
        if groups and (joined := _joined(groups[-1], nest, cores)) is not None:
            groups[-1] = joined
        else:
            groups.append(Group((nest,), nest.axes))
    return groups


def _joined(group: Group, nest: Nest, cores: int) -> Group | None:
    """The group with one more nest, unless too few of its axes would remain shared."""
    if largest(size_of(nest.axes)) > _MOST_GROWTH * group.work:
        return None
    sliding, partners = {slide.output for slide in nest.slides}, dict[Axis, Axis]()
    for shared in group.shared:
        free = (axis for axis in nest.axes if axis not in sliding and axis not in partners.values())
        if (partner := next((axis for axis in free if _walk_together(group, shared, nest, axis)), None)) is not None:
            partners[shared] = partner
    if largest(size_of(list(partners))) < max(2, min(cores, largest(size_of(group.shared)))):
        return None
    fresh = {axis: Axis(Var("i", "int32"), axis.extent) for axis in partners}

    def renamed(member: Nest, own: dict[Axis, Axis]) -> Nest:
        for shared, axis in own.items():
            member = member.with_axis(axis, (fresh[shared],), fresh[shared].var)
        return member

    members = [renamed(member, {axis: axis for axis in partners}) for member in group.nests]
    return Group((*members, renamed(nest, partners)), tuple(fresh.values()))


def _walk_together(group: Group, shared: Axis, nest: Nest, axis: Axis) -> bool:
    """Whether an axis of a nest walks some tensor as a group's axis does, and reads none of the group's other rows."""
    if axis.extent != shared.extent:
        return False
    theirs = {
        (buffer, stride)
        for member in group.nests
        for (buffer, _), stride in zip(member.accesses, member.strides[shared], strict=True)
        if stride
    }
    if not any(
        (buffer, stride) in theirs for (buffer, _), stride in zip(nest.accesses, nest.strides[axis], strict=True)
    ):
        return False
    writers = {member.buffer: member for member in group.nests}
    for buffer, offset in nest.accesses[1:]:
        if (writer := writers.get(buffer)) is not None:
            stride = writer.strides[shared][0] or 0
            if not _is_digit(writer.offset, writer, shared, stride) or not _is_digit(offset, nest, axis, stride):
                return False
    return True


def _is_digit(offset: Expr, nest: Nest, axis: Axis, stride: int) -> bool:
    """Whether an offset gives away the position along an axis, as `offset // stride % extent`."""
    analyzer = analyzer_over(nest.axes + nest.terms)
    return stride > 0 and analyzer.simplify(offset // stride % axis.extent).same_as(axis.var)
