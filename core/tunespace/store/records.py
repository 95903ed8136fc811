"""What a store holds."""

from dataclasses import dataclass
from math import inf


@dataclass(frozen=True)
class Key:
    """Records answer only for the same workload and target, and compete only on the same device."""

    workload: str
    """Its fingerprint."""
    target: str
    """Its attributes, as canonical JSON."""
    device: str
    """The model of the device that measured."""


@dataclass(frozen=True)
class Record:
    """One trial. Its recipe is stored apart, since it is large and seldom needed."""

    candidate: str
    family: str
    space: str
    """The hash of the space that offered the candidate."""
    outcome: str
    """`ok`, or the class of the failure."""
    seconds: float | None = None
    standing: str = "trial"
    """`trial` until its search ends. Then `finalist`, with `seconds` timed again beside the others, or `beaten`."""
    reason: str = ""
    component: str = ""
    """The component at fault."""
    code: str = ""
    """The digest of the program that was checked and timed."""
    elapsed: float = 0.0
    """Seconds from the start of its run."""

    @property
    def rank(self) -> tuple[bool, float]:
        """Less is better. A beaten record's one brief timing does not outrank a finalist's many."""
        return self.standing == "beaten", inf if self.seconds is None else self.seconds


@dataclass(frozen=True)
class Summary:
    """The records under one key."""

    key: Key
    name: str
    target_name: str
    operations: float
    weight: float
    records: int
    best_seconds: float | None
