"""Rewrites of a whole model, between reading it and cutting it into tasks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from tunespace.api.component import Declined, SpaceMember
from tunespace.api.target import Numerics, Target

if TYPE_CHECKING:
    from tunespace.kit.ops import Graph, Value


@dataclass(frozen=True)
class PassContext:
    target: Target
    numerics: Numerics
    report: Callable[[Value, str | Declined], None]
    """Say what the pass did at a value, or why it did nothing there. `tunespace explain` shows it."""
    claim: Callable[[str, Value, Sequence[Value]], Value | Declined]
    """Given a kernel rule's name, a result and its operands: one value that computes the result in a single function.

    It declines, and reports why, unless that rule is in the space and matches the function.
    """
    is_served: Callable[[Value, Sequence[Value]], bool | Declined] = lambda *_: Declined("the space has no rules")
    """Given a product and the tensors that its operands are computed from: whether a rule takes it as one function.

    Only the kernel rules that set `computes_operands` are asked.
    """


@dataclass(frozen=True)
class GraphPass(SpaceMember):
    """Turns a graph into one that computes the same.

    Passes that simplify have the phase PREPARE, those that claim subgraphs MAIN, and layout and fusion FINISH.
    """

    kind: ClassVar[str] = "graph pass"

    def apply(self, graph: Graph, context: PassContext) -> Graph | Declined:
        """Return the new graph, or why there is nothing to do."""
        raise NotImplementedError
