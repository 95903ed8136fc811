"""Tensor intrinsic groups: how a plugin describes one hardware instruction."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, TypeAlias

from tvm import s_tir

from tunespace.api.component import FamilyMember
from tunespace.api.sources import ExternalSource
from tunespace.api.target import Target

Intrinsic: TypeAlias = s_tir.TensorIntrin | str
"""A description with its implementation, or the name under which TVM already has them."""


@dataclass(frozen=True)
class Intrinsics:
    """The members for one operand layout of an instruction. Only `compute` is required."""

    compute: Intrinsic
    init: Intrinsic | None = None
    load_a: Intrinsic | None = None
    load_b: Intrinsic | None = None
    store: Intrinsic | None = None


@dataclass(frozen=True)
class IntrinGroup(FamilyMember):
    """One hardware instruction. Its shape, types, layouts and scopes are read from its intrinsics."""

    kind: ClassVar[str] = "intrinsic group"

    def intrinsics(self, read_scope: str, write_scope: str) -> Sequence[Intrinsics]:
        """Return the intrinsics for each operand layout.

        Loads read from `read_scope`, and stores write to `write_scope`.

        This is called only when a workload needs the group, so make or import the intrinsics here.
        """
        raise NotImplementedError

    def capacities(self, target: Target) -> Mapping[str, int]:
        """The bytes that each of the group's own memories holds, by scope. A candidate that needs more is rejected."""
        return {}

    def sources(self, target: Target) -> Sequence[ExternalSource]:
        """The files that define the functions which the intrinsics call by `call_extern`."""
        return ()
