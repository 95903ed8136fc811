"""A search's progress on stderr: bars that redraw in place on a terminal, and plain lines elsewhere."""

from __future__ import annotations

import time
from math import inf
from typing import TYPE_CHECKING, Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeElapsedColumn

from tunespace.cli.output import duration, note, printable

if TYPE_CHECKING:
    from tunespace.search.task import Task
    from tunespace.store import Record

_QUIET_SECONDS = 10.0


class SearchProgress:
    def __init__(self, trials: int | None, started: float) -> None:
        console = Console(stderr=True)
        self._trials, self._started, self._last_line = trials, started, started
        self._rows: dict[Task, TaskID] = {}
        self._bars = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=20),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.fields[status]}", markup=False),
            console=console,
            refresh_per_second=2,  # drawing competes with the kernels that are being timed
            disable=not console.is_interactive,
        )

    def __enter__(self) -> Self:
        if not self._bars.disable:
            self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bars.disable:
            self._bars.stop()

    def __call__(self, task: Task, record: Record | None) -> None:
        failed = sum(x.outcome != "ok" for x in task.records)
        status = "".join(f"best {duration(x.seconds)} ({x.family})" for x in task.fastest(1)) or "no result yet"
        status += f", {failed} failed" if failed else ""
        if task not in self._rows:
            self._rows[task] = self._bars.add_task(printable(task.workload.name), total=None, status="")
        total = self._trials if len(self._rows) == 1 else None
        self._bars.update(self._rows[task], completed=len(task.records), total=total, status=printable(status))
        now = time.monotonic()
        improved = record is not None and (record.seconds or inf) <= task.best < inf
        if (
            self._bars.disable
            and task.records
            and (record is None or improved or now > self._last_line + _QUIET_SECONDS)
        ):
            self._last_line = now
            step = f"trial {len(task.records)}" if record else f"{len(task.records)} trials in the store"
            note(f"[{now - self._started:6.1f} s] {task.workload.name}: {step}, {status}")
