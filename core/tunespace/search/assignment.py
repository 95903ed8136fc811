"""A family's work on one workload, in the form in which it is sent to a builder process."""

import pickle
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Generic, TypeVar

import cloudpickle

from tunespace.api import Backend
from tunespace.search.bound_family import BoundFamily
from tunespace.space.family import Family
from tunespace.workloads.expected import Expected
from tunespace.workloads.workload import Workload

Bound = TypeVar("Bound", bound=BoundFamily)


@dataclass(frozen=True)
class Assignment(Generic[Bound]):
    """It travels as bytes, which also key each worker's cache, so that a process applies a family's rules only once."""

    payload: bytes

    @staticmethod
    def of(kind: type[Bound], family: Family, workload: Workload, backend: Backend) -> "Assignment[Bound]":
        return Assignment(cloudpickle.dumps((kind, family, replace(workload, expected=Expected()), backend)))

    def unpack(self) -> tuple[Bound, Workload, Backend]:
        return _unpack(self.payload)

    @property
    def bound(self) -> Bound:
        return self.unpack()[0]


@lru_cache(maxsize=32)
def _unpack(payload: bytes) -> tuple[Any, Workload, Backend]:
    kind, family, workload, backend = pickle.loads(payload)
    return kind(family, workload.func), workload, backend
