"""A family's work on one workload, as a builder process receives it."""

import pickle
from dataclasses import dataclass, replace
from functools import lru_cache

import cloudpickle

from tunespace.api import Backend
from tunespace.families import Family, Opened, open_family
from tunespace.workloads import Workload
from tunespace.workloads.expected import Expected


@dataclass(frozen=True)
class Assignment:
    """It travels as bytes, which also key each worker's cache: sketches are made once in each process."""

    payload: bytes

    @staticmethod
    def of(family: Family, workload: Workload, backend: Backend) -> "Assignment":
        return Assignment(cloudpickle.dumps((family, replace(workload, expected=Expected()), backend)))

    @property
    def opened(self) -> Opened:
        return _unpack(self.payload)[0]

    @property
    def backend(self) -> Backend:
        return _unpack(self.payload)[1]

    @property
    def symbol(self) -> str:
        return _unpack(self.payload)[2]


@lru_cache(maxsize=32)
def _unpack(payload: bytes) -> tuple[Opened, Backend, str]:
    family, workload, backend = pickle.loads(payload)
    return open_family(family, workload.func), backend, workload.symbol
