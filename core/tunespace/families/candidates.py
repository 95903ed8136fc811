"""What an opened family hands out."""

import hashlib
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from tvm.tirx import PrimFunc

from tunespace.api import Lowered
from tunespace.families.family import Family

FailureKind = Literal["rejected", "build", "crash", "timeout", "wrong"]


@dataclass(frozen=True)
class Failure:
    kind: FailureKind
    reason: str
    component: str
    """The component at fault, or the one that did the rejecting."""


@dataclass(frozen=True)
class Verdict:
    """What one rule did with one block."""

    rule: str
    block: str
    applied: bool
    reason: str = ""
    is_fault: bool = False
    """The rule did not decline: it raised, or returned nonsense."""


@dataclass(frozen=True)
class Candidate:
    family: str
    recipe: str
    """JSON: a trace, or knob settings. With the workload, it rebuilds the kernel."""
    variant: str = ""
    """Whatever else decides the code: the numerics, and a kernel rule's options."""

    @cached_property
    def id(self) -> str:
        return hashlib.sha256("\0".join((self.family, self.variant, self.recipe)).encode()).hexdigest()[:16]


class Opened(ABC):
    """A family at work on one function."""

    def __init__(self, family: Family, func: PrimFunc) -> None:
        self.family = family
        self.func = func

    @property
    @abstractmethod
    def verdicts(self) -> list[Verdict]: ...

    @property
    @abstractmethod
    def size(self) -> int:
        """How many candidates there are, before any is rejected; an estimate unless `is_enumerated`."""

    @property
    @abstractmethod
    def is_enumerated(self) -> bool:
        """Whether indices from 0 to `size` draw each candidate exactly once."""

    @abstractmethod
    def draw(self, seed: int, index: int) -> Candidate | Failure:
        """One element of the family's stream of candidates, which starts with its best guesses.

        It depends on the arguments alone, so any worker may draw any part of the stream.
        """

    @abstractmethod
    def adapt(self, recipe: str) -> Candidate | Failure:
        """The candidate that is most like one of this family for the same computation at other sizes."""

    @abstractmethod
    def lower(self, recipe: str) -> Lowered: ...

    def candidate(self, recipe: str, options: str = "") -> Candidate:
        return Candidate(self.family.name, recipe, ",".join(sorted(self.family.context.numerics.enabled)) + options)
