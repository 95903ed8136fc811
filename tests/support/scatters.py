"""Scatters whose results depend on the order of their updates, and a loop in NumPy that applies them one by one."""

import numpy as np

from tests.conftest import require_torch
from tests.support.streams import workloads_of
from tunespace.search.kinds import bind_family

torch = require_torch()
F = torch.nn.functional

_INDEX = torch.int64

CASES = {
    "added rows": (lambda x, at, new: x.index_add(0, at, new), np.add, (37, 70), ((2500,), _INDEX), (2500, 70)),
    "histogram": (lambda x, at, new: x.scatter_add(1, at, new), np.add, (3, 11), ((3, 2300), _INDEX), (3, 2300)),
    "replaced rows": (
        lambda x, at, new: x.index_copy(1, at, new),
        lambda _, new: new,
        (2, 290, 5),
        ((600,), _INDEX),
        (2, 600, 5),
    ),
    "messages": (
        lambda x, at, sources: x.index_add(0, at, x[sources]),
        np.add,
        (150, 40),
        ((900,), _INDEX),
        ((900,), _INDEX),
    ),
    "padded rows": (
        lambda x, at, new: x.index_add(0, at, F.pad(new, (3, 2))),
        np.add,
        (20, 13),
        ((700,), _INDEX),
        (700, 8),
    ),
    "elements": (lambda x, at, new: x.scatter_add(1, at, new), np.add, (2, 50, 3), ((2, 600, 3), _INDEX), (2, 600, 3)),
}
WHOLE_ROWS = [name for name in CASES if name != "elements"]


def scatter_of(name, space, suffix="scatter", dtype=torch.float16):
    """The scatter of one of the cases, its family, its arguments, and its result."""
    function, combine, *shapes = CASES[name]
    (workload,) = [each for each in workloads_of(function, *shapes, dtype=dtype) if "scatter" in each.name]
    rng, (start, places, *others, result) = np.random.default_rng(0), workload.parameters
    x = rng.normal(size=start.shape).astype(start.dtype)
    at = np.minimum(rng.integers(x.shape[1] * 5 // 4, size=places.shape), x.shape[1] - 1)  # the last row gets many
    if name == "messages":
        given = [x[0], rng.integers(x.shape[1], size=others[-1].shape)]
        updates = x[:, given[1]]
    else:
        given = [updates := rng.normal(size=others[0].shape).astype(others[0].dtype)]
    if name == "padded rows":
        updates = np.pad(updates[None], [(0, 0), (0, 0), (3, 2)])
    expected = x.astype(result.dtype)
    for outer, step in np.ndindex(updates.shape[:2]):
        row = outer, at[outer % len(at), step], np.arange(x.shape[2])
        expected[row] = combine(expected[row], updates[outer, step])
    (family,) = [each for each in space.families if each.name.endswith(f"/{suffix}")]
    return workload, bind_family(family, workload.func), [x, at, *given, np.zeros_like(expected)], expected
