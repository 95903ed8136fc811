"""Sorts of keys with many ties and with the extremes of their types, and NumPy's stable order of them."""

import numpy as np

from tests.conftest import require_torch
from tests.support.streams import workloads_of
from tunespace.search.kinds import bind_family

torch = require_torch()

CASES = {
    "short rows": ((23, 37), 1, torch.float16),
    "one key": ((5, 1, 2), 1, torch.float32),
    "a whole tile": ((2, 512), 1, torch.int32),
    "long columns": ((2, 1100, 3), 1, torch.float32),
    "wide keys": ((2, 5000), 1, torch.int64),
    "two runs": ((600,), 0, torch.float64),
}


def sort_of(name, space):
    """The sort of one of the cases, its family, its arguments, and its result."""
    shape, axis, dtype = CASES[name]
    workloads = workloads_of(lambda x: x.argsort(dim=axis, stable=True), shape, dtype=dtype)
    (workload,) = [each for each in workloads if each.name == "argsort"]
    rng, keys = np.random.default_rng(0), workload.parameters[0]
    limits = np.iinfo(keys.dtype)
    choices = [limits.min, -1, 0, limits.max, *rng.integers(limits.min, limits.max, keys.shape[1] // 2)]
    given = rng.choice(np.array(choices, keys.dtype), keys.shape)
    (family,) = [each for each in space.families if each.name.endswith("/sort")]
    arguments = [given, np.full(keys.shape, -1, "int64")]
    return workload, bind_family(family, workload.func), arguments, given.argsort(1, kind="stable")
