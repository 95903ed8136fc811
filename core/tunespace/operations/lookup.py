"""Results from the store, without measuring."""

from collections.abc import Mapping
from pathlib import Path

from tunespace.api import Binary, Numerics
from tunespace.operations.setup import space_for
from tunespace.options import with_options
from tunespace.plugins import installed
from tunespace.results import Result
from tunespace.search.provenance import Provenance
from tunespace.space import Space
from tunespace.store import DEFAULT_PATH, Key, Record, Store
from tunespace.targets import TargetLike, backend_for, find_target
from tunespace.workloads import Workload, WorkloadLike, load_workload


def best(
    func: WorkloadLike,
    target: TargetLike | Space | None = None,
    *,
    db: str | Path = DEFAULT_PATH,
    lock: str | Path | None = None,
    numerics: Mapping[str, bool] | None = None,
) -> Result | None:
    """The fastest stored kernel of `func` for `target`, or None if there is none.

    It may come from any space that loses no more precision than `numerics` allows; under a `lock`, only from that
    one. Records from this
    machine's model of device come before those from others.
    """
    workload = load_workload(func)
    target = space_for(target, None, lock=lock) if lock is not None else "host" if target is None else target
    allowed = with_options(target.numerics if isinstance(target, Space) else Numerics(), numerics or {}, "numerics")
    found = target.target if isinstance(target, Space) else find_target(target, installed())
    if not Path(db).expanduser().exists():
        return None
    here = backend_for(found, installed()).device_name(found)
    with Store(db) as store:
        provenance = Provenance(store, target if isinstance(target, Space) else None)
        spaces = provenance.allowed_spaces(allowed.enabled)
        keys = [x.key for x in store.summaries(workload.fingerprint) if x.key.target == found.key]
        leaders = [(key, record) for key in keys for record in store.fastest(key, spaces)]
        if not leaders:
            return None
        key, record = min(leaders, key=lambda x: (x[0].device != here, x[1].rank))
        return result_of(store, provenance, key, provenance.stored_form(workload), record)


def result_of(
    store: Store,
    provenance: Provenance,
    key: Key,
    workload: Workload,
    record: Record,
    binary: Binary | None = None,
) -> Result:
    """The result no longer needs the store. It needs the record's plugin only to rebuild."""
    recipe = store.recipe(key, record.candidate)
    return Result(workload, record, recipe, lambda: (provenance.space_of(record), provenance.family_of(record)), binary)
