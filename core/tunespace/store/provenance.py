"""From a stored record back to what made it: the function, the space and the family."""

from tunespace.errors import TunespaceError, summary
from tunespace.space.family import Family
from tunespace.space.given import HAND_WRITTEN, IMPORTED, given_family
from tunespace.space.resolver import restore
from tunespace.space.space import Space
from tunespace.store.records import Record
from tunespace.store.store import Store
from tunespace.workloads.fingerprint import former_fingerprint
from tunespace.workloads.normalize import basic_form
from tunespace.workloads.stored import has_code, read_ir
from tunespace.workloads.workload import Workload


class Provenance:
    def __init__(self, store: Store, current: Space | None = None) -> None:
        self._store = store
        self._descriptions = store.spaces()
        self._spaces = {} if current is None else {current.hash: current}
        self._current = current

    def allowed_spaces(self, numerics: frozenset[str] | None = None) -> set[str]:
        """The hashes of the stored spaces that lose no more precision than `numerics`, or the current space, allows.

        Under a lock, only the locked space is allowed.
        """
        if self._current is not None and self._current.is_locked:
            return {self._current.hash}
        if numerics is None:
            numerics = self._current.numerics.enabled if self._current else frozenset()
        return {
            space
            for space, description in self._descriptions.items()
            if all(name in numerics for name, on in description.get("numerics", {}).items() if on)
        }

    def workload(self, fingerprint: str, name: str) -> Workload:
        try:
            # The records were made for this very form, even if an earlier release left it less simplified.
            func = basic_form(read_ir(self._store.function(fingerprint) or ""), name)
            if fingerprint not in ((stored := Workload(name, func)).fingerprint, former_fingerprint(func)):
                raise ValueError("it is not the function that its fingerprint names")
        except (ValueError, TypeError, AttributeError, RuntimeError) as error:
            raise TunespaceError(
                f"the store {self._store.path} has a damaged copy of {name}: {summary(error)}; tune into a new store"
            ) from None
        if has_code(func):
            raise TunespaceError(f"the stored copy of {name} has code of its own; pass the function itself to ts.best")
        return stored

    def space_of(self, record: Record) -> Space:
        if record.space not in self._spaces:
            try:
                self._spaces[record.space] = restore(self._descriptions[record.space])
            except (KeyError, TypeError, AttributeError):
                raise TunespaceError(
                    f"the store {self._store.path} has a damaged space; tune into a new store"
                ) from None
        return self._spaces[record.space]

    def family_of(self, record: Record) -> Family:
        """The family that made a record, with the options that it had then."""
        if record.family in (HAND_WRITTEN, IMPORTED):
            return given_family(record.family, self.space_of(record).context)
        for family in self.space_of(record).families:
            if family.name == record.family:
                return family
        name = record.family.partition("/")[0]
        plugin = self._descriptions[record.space]["plugins"].get(name, {})
        if name == "local":
            raise TunespaceError("this record comes from a component outside any package; pass its Space as the target")
        package = f"{plugin.get('distribution', name)}=={plugin.get('version', '*')}"
        raise TunespaceError(
            f"this record comes from family {record.family} of plugin {name}, which is not installed or no "
            f"longer has it; run: pip install '{package}'"
        )
