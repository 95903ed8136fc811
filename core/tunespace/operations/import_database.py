"""Import MetaSchedule's JSON database into a store."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tunespace.api import Context, Numerics, Target
from tunespace.environment import muted
from tunespace.errors import TunespaceError, summary
from tunespace.search.bound_family import Candidate
from tunespace.search.trace_family import TraceFamily
from tunespace.space.given import IMPORTED, given_family
from tunespace.space.registry import installed
from tunespace.space.space import Space
from tunespace.space.targets import TargetLike, backend_for, find_target
from tunespace.store import recipes
from tunespace.store.meta_schedule import RECORDS, WORKLOADS, read_record, read_workload
from tunespace.store.records import Key, Record
from tunespace.store.store import Store
from tunespace.store.vetting import require_harmless
from tunespace.textfiles import read_lines
from tunespace.workloads.names import names_of
from tunespace.workloads.normalize import normalize
from tunespace.workloads.workload import Workload


@dataclass(frozen=True)
class Skipped:
    file: str
    line: int
    reason: str


@dataclass
class Imported:
    added: int = 0
    present: int = 0
    skipped: list[Skipped] = field(default_factory=list)


def import_database(path: Path, db: Path, target: TargetLike | None = None) -> Imported:
    """Import a database in one transaction. Nothing is built or run: a kernel is checked when it is first used."""
    folder = path.parent if path.is_file() else path
    files = {path.name.lower(): path for path in folder.iterdir()} if folder.is_dir() else {}
    if missing := [name for name in (WORKLOADS, RECORDS) if name not in files]:
        raise TunespaceError(f"{folder} has no {' and no '.join(missing)}; name MetaSchedule's work_dir")
    override = None if target is None else find_target(target, installed())
    with Store(db, writable=True) as store, store.transaction(), muted():
        importer = _Importer(store, override)
        importer.read(files[WORKLOADS], files[RECORDS])
    importer.done.skipped.sort(key=lambda skip: (skip.file != files[WORKLOADS].name, skip.line))
    return importer.done


class _Importer:
    def __init__(self, store: Store, override: Target | None) -> None:
        self._store, self._override = store, override
        self._targets: dict[str, tuple[Target, str]] = {}
        self._names: dict[Workload, list[str]] = {}
        self.done = Imported()

    def read(self, workload_file: Path, record_file: Path) -> None:
        workloads = list(self._workloads(workload_file))
        added: defaultdict[tuple[Workload, Target, Key], list[tuple[int, Record]]] = defaultdict(list)
        for line, text in read_lines(record_file, "database"):
            try:
                stock = read_record(text)
                if not 0 <= stock.workload < len(workloads):
                    raise ValueError(
                        f"it names workload {stock.workload}, and {workload_file.name} has {len(workloads)}"
                    )
                if (workload := workloads[stock.workload]) is None:
                    raise ValueError("its workload was skipped")
                require_harmless(stock.instructions)
                target, space = self._target(stock.target)
            except (ValueError, TypeError, KeyError, IndexError, RecursionError, TunespaceError) as error:
                self.done.skipped.append(Skipped(record_file.name, line, summary(error)))
                continue
            candidate = Candidate(IMPORTED, recipes.from_instructions(stock.instructions, self._names[workload]))
            key = Key(workload.fingerprint, target.key, IMPORTED)  # the database does not say which device it was
            record = Record(candidate.id, IMPORTED, space, "ok", stock.seconds)
            if self._store.add(key, record, candidate.recipe):
                added[workload, target, key].append((line, record))
                self.done.added += 1
            else:
                self.done.present += 1
        for (workload, target, key), records in added.items():
            self._drop_broken_leaders(workload, target, key, records, record_file.name)

    def _workloads(self, file: Path) -> Iterator[Workload | None]:
        for line, text in read_lines(file, "database"):
            try:
                func = read_workload(text)
                workload = Workload("imported", normalize(func, "the function"), func)
                name = f"imported_{workload.fingerprint[:8]}"
                self._store.add_workload(workload.fingerprint, name, workload.operations, *workload.texts)
                self._names[workload] = names_of(workload.func)
            except (ValueError, RuntimeError, TunespaceError) as error:
                self.done.skipped.append(Skipped(file.name, line, summary(error)))
                yield None
            else:
                yield workload

    def _target(self, described: Any) -> tuple[Target, str]:
        """A record's target, and the hash of the space without components that its imported records are filed under."""
        if (text := json.dumps(described)) not in self._targets:
            if not isinstance(described, dict) and self._override is None:
                raise ValueError("it has no target; name one with --target")
            target = self._override or find_target(described, installed())
            if isinstance(described, dict) and described.get("kind", target.kind) != target.kind:
                raise ValueError(f"it is for a {described['kind']!s:.40} target, and {target.name} is {target.kind}")
            empty = Space(target, Numerics(), (), (), backend_for(target, installed()), {})
            description = {**empty.description, "noted": {}, "installs": {}}
            space = hashlib.sha256(f"{IMPORTED} {target.key}".encode()).hexdigest()[:32]
            self._store.add_space(space, target.key, description)
            self._targets[text] = target, space
        return self._targets[text]

    def _drop_broken_leaders(
        self, workload: Workload, target: Target, key: Key, records: list[tuple[int, Record]], file: str
    ) -> None:
        """Replay the fastest traces until one works, and drop those that fail. Replaying them all would take hours."""
        family = TraceFamily(given_family(IMPORTED, Context(target)), workload.func)
        for line, record in sorted(records, key=lambda record: record[1].rank):
            try:
                family.schedule(self._store.recipe(key, record.candidate))
                return
            except Exception as error:
                self._store.remove(key, record)
                self.done.added -= 1
                self.done.skipped.append(Skipped(file, line, f"its trace does not replay: {summary(error)}"))
