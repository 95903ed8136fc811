"""How a rule's work on a block ends, and how a candidate fails."""

from dataclasses import dataclass
from typing import Literal

FailureKind = Literal["rejected", "build", "crash", "timeout", "wrong"]


@dataclass(frozen=True)
class Failure:
    """Why a candidate has no time."""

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
    """If true, the rule did not decline: it raised, or returned nonsense."""
