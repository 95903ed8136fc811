"""Results from the stores. Nothing is measured unless a record's code has changed."""

import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from pathlib import Path

from tunespace.api import Backend, Binary, Declined, Numerics, ShippedRecords, Target
from tunespace.errors import TunespaceError
from tunespace.options import with_options
from tunespace.runtime.result import Result, Unchecked, up_to_date
from tunespace.search.bound_family import Candidate
from tunespace.space.family import Family
from tunespace.space.given import IMPORTED
from tunespace.space.registry import installed
from tunespace.space.resolver import resolve, space_for, usual_space
from tunespace.space.space import Space
from tunespace.space.targets import TargetLike, backend_for, find_target, split_rule_options
from tunespace.store.provenance import Provenance
from tunespace.store.records import Key, Record
from tunespace.store.shipped import open_shipped
from tunespace.store.store import DEFAULT_PATH, Store
from tunespace.units import duration
from tunespace.workloads.sources import WorkloadLike, load_workload
from tunespace.workloads.workload import Workload

_SECONDS = attrgetter("seconds")
_MOST_LEADERS = 1000
_MOST_TRIES = 5  # of one family's records from one space; if so many have changed, the rest have too
_NOISE = 1.25  # a kernel that is timed again may seem this much slower, and still be as good as it was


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
    one. The records that plugins ship compete too. Those from this machine's model of device come first, and
    imported ones last. A record whose plugin has changed is built again: if its code differs it is timed again,
    and if it no longer builds it gives way to the next best, with a warning. The store is not written to.
    """
    workload = load_workload(func)
    return Lookup.of(target, db, lock, numerics).results([workload], even_broken=True).get(workload.fingerprint)


@dataclass(frozen=True)
class Lookup:
    """A question to a store: the file, the target, and which spaces' records may answer."""

    db: Path
    target: Target
    space: Space | None
    numerics: Numerics

    @staticmethod
    def of(
        target: TargetLike | Space | None, db: str | Path, lock: str | Path | None, numerics: Mapping[str, bool] | None
    ) -> "Lookup":
        target = space_for(target, None, lock=lock) if lock is not None else "host" if target is None else target
        if not isinstance(target, Space) and split_rule_options(target, installed())[1]:
            target = resolve(target)  # its options may allow other numerics
        space = target if isinstance(target, Space) else None
        allowed = with_options(space.numerics if space else Numerics(), numerics or {}, "numerics")
        found = target.target if isinstance(target, Space) else find_target(target, installed())
        return Lookup(Path(db).expanduser(), found, space, allowed)

    @property
    def backend(self) -> Backend:
        return self.space.backend if self.space else backend_for(self.target, installed())

    @cached_property
    def whole_space(self) -> Space:
        """The space that reads a model and guesses its kernels: the one given, or else the target's usual one."""
        return self.space or usual_space(self.target, self.numerics)

    @property
    def shipped(self) -> Sequence[ShippedRecords]:
        return self.space.shipped if self.space else installed().of_type(ShippedRecords)

    def stores(self) -> Iterator[Store]:
        """The user's store, if it exists, and then those that plugins ship. Each is open until the next is."""
        if self.db.exists():
            with Store(self.db) as store:
                yield store
        yield from open_shipped(self.shipped)

    def results(self, workloads: Sequence[Workload], *, even_broken: bool = False) -> dict[str, Result]:
        """The best result of each workload that has one, by the workload's fingerprint.

        With `even_broken`, a workload none of whose records rebuilds gets one all the same, which fails when used.
        """
        found, last_resorts, standings = dict[str, Result](), dict[str, Result](), dict[str, tuple[float, ...]]()
        for store in self.stores():
            provenance = Provenance(store, self.space)
            for workload in workloads:
                leaders, fingerprint = self._leaders(store, provenance, workload), workload.fingerprint
                if not leaders or (fingerprint in found and self._preference(*leaders[0]) >= standings[fingerprint]):
                    continue
                result, is_usable = _first_usable(leaders, store, provenance, workload, self._can_build)
                standing = (*self._preference(*leaders[0])[:-1], result.seconds)
                if not is_usable:
                    last_resorts.setdefault(fingerprint, result)
                elif fingerprint not in found or standing < standings[fingerprint]:
                    found[fingerprint], standings[fingerprint] = result, standing
        return {**last_resorts, **found} if even_broken else found

    @cached_property
    def _can_build(self) -> bool:
        return bool(self.backend.compiler(self.target))

    @cached_property
    def _device_here(self) -> str | Declined:
        return self.backend.device_name(self.target)

    def _preference(self, key: Key, record: Record) -> tuple[float, ...]:
        return key.device != self._device_here, key.device == IMPORTED, record.rank[1]

    def _leaders(self, store: Store, provenance: Provenance, workload: Workload) -> list[tuple[Key, Record]]:
        """A workload's valid records that may answer, in the order of preference."""
        spaces = provenance.allowed_spaces(self.numerics.enabled)
        summaries = [summary for fingerprint in workload.forms for summary in store.summaries(fingerprint)]
        keys = [summary.key for summary in summaries if summary.key.target == self.target.key]
        leaders = [(key, record) for key in keys for record in store.fastest(key, spaces, _MOST_LEADERS)]
        return sorted(leaders, key=lambda pair: (*self._preference(*pair)[:-1], pair[1].rank))


def _first_usable(
    leaders: Sequence[tuple[Key, Record]], store: Store, provenance: Provenance, workload: Workload, can_build: bool
) -> tuple[Result, bool]:
    """The best result among `leaders` as the code is today, and whether it can be used at all."""
    results, unusable, tries = list[Result](), list[tuple[Result, TunespaceError]](), Counter[tuple[str, str]]()
    for key, record in leaders:
        if results and (key.device != leaders[0][0].device or min(map(_SECONDS, results)) <= record.rank[1]):
            break
        tries[record.space, record.family] += 1
        if tries[record.space, record.family] > _MOST_TRIES:
            continue
        result = result_of(store, provenance, key, workload.forms[key.workload], record)
        try:
            is_settled = not record.code or not can_build or provenance.is_unchanged(record)
            results.append(result if is_settled else up_to_date(result, has_its_clock=provenance.has_its_clock(record)))
        except TunespaceError as error:
            unusable.append((result, error))
        else:
            if results[-1].seconds <= _NOISE * record.rank[1]:
                break
    if not results and (unchecked := [result for result, error in unusable if isinstance(error, Unchecked)]):
        return unchecked[0], True  # it may well be right, so using it says to go where the device is
    chosen = min(results, key=_SECONDS, default=None)
    for first, cause in unusable[:1]:
        instead = f"the next best takes its place, {_described(chosen)}" if chosen else "nor can any other"
        heading = f"the best record of {workload.name}, {_described(first)}, cannot be used"
        warnings.warn(f"{heading}, and {instead}: {cause}", stacklevel=1)
    return (chosen, True) if chosen else (unusable[0][0], False)


def _described(result: Result) -> str:
    return f"{duration(result.seconds, result.cycles)} of family {result.family}"


def result_of(
    store: Store, provenance: Provenance, key: Key, workload: Workload, record: Record, binary: Binary | None = None
) -> Result:
    """Make the result of a record. It no longer needs the store, and needs the record's plugin only to rebuild."""
    recipe = store.recipe(key, record.candidate)
    return Result(
        workload,
        record,
        recipe,
        lambda: (provenance.space_of(record), provenance.family_of(record)),
        binary,
        provenance.cycles_of(record),
    )


def guessed_result(space: Space, families: Sequence[Family], workload: Workload, guess: Candidate) -> Result:
    family = next(family for family in families if family.name == guess.family)
    return Result(workload, Record(guess.id, guess.family, space.hash, "ok"), guess.recipe, lambda: (space, family))
