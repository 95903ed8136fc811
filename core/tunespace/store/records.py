"""What a store holds."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from math import inf
from typing import Any


@dataclass(frozen=True)
class Key:
    """What records are filed under. They answer only for this workload and target, and compete only on this device."""

    workload: str
    """The workload's fingerprint."""
    target: str
    """The target's attributes, as canonical JSON."""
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
    """The record's place in the ranking: `trial` until its search ends, and then `finalist` or `beaten`.

    A finalist's `seconds` were timed again, in turns with the other finalists.
    """
    reason: str = ""
    component: str = ""
    """The component at fault."""
    code: str = ""
    """The digest of the program that was checked and timed."""
    elapsed: float = 0.0
    """When the trial ended, in seconds from the start of its run."""
    details: str = ""
    """For a failure: the traceback, the compiler's output, or the values that differ."""

    @property
    def rank(self) -> tuple[bool, float]:
        """The key that records are sorted by, the best first.

        A beaten record's one brief timing outranks no finalist.
        """
        return self.standing == "beaten", inf if self.seconds is None else self.seconds


@dataclass(frozen=True)
class Summary:
    """The count and the best time of the records under one key."""

    key: Key
    name: str
    target_name: str
    operations: float
    weight: float
    records: int
    best_seconds: float | None


def cycles_of(seconds: float | None, description: Mapping[str, Any]) -> int | None:
    """A time in cycles, if the stored description of its space says that a runner counted them."""
    hertz = description.get("runner", {}).get("hertz")
    return round(seconds * hertz) if seconds and hertz else None


def count_failures(records: Iterable[Record]) -> Counter[tuple[str, str]]:
    """How many of the records failed in each way: by the component at fault, and the class with its reason."""
    failed = (record for record in records if record.outcome != "ok")
    return Counter(map(way_of_failing, failed))


def way_of_failing(record: Record) -> tuple[str, str]:
    return record.component, f"{record.outcome}: {record.reason}"
