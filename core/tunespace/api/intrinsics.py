"""Tensor intrinsic groups: how a plugin describes one hardware instruction."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, TypeAlias

from tvm import s_tir

from tunespace.api.component import FamilyMember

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
