"""The flags that several commands share."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tunespace.environment import hidden
from tunespace.errors import TunespaceError

if TYPE_CHECKING:
    from tunespace.space import Space

Json = Annotated[bool, typer.Option("--json", help="Print one JSON document and nothing else.")]
Db = Annotated[Path, typer.Option("--db", metavar="FILE", help="The store.")]
Seed = Annotated[int, typer.Option(metavar="N", help="Decides which candidates are sampled.")]
Jobs = Annotated[
    int | None, typer.Option("--jobs", "-j", metavar="N", help="Builder processes; by default, one a core.")
]
Target = Annotated[
    str | None,
    typer.Option(
        "--target", metavar="TARGET", help="A name from `tunespace targets` (host), JSON, or 'cuda -arch=sm_80'."
    ),
]
Lock = Annotated[Path | None, typer.Option("--lock", metavar="FILE", help="Use exactly the space that a lock pins.")]
RuleSet = Annotated[str | None, typer.Option(metavar="NAME", help="Start from a named selection of components.")]
SpaceFile = Annotated[Path | None, typer.Option("--space", metavar="FILE", help="A space file (TOML).")]
Only = Annotated[list[str] | None, typer.Option(metavar="NAME", help="Keep only this plugin's or rule's families.")]
Without = Annotated[list[str] | None, typer.Option(metavar="NAME", help="Leave out a plugin or a component.")]
Set = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="OWNER.OPTION=VALUE", help="Set an option of a component, of search or of numerics."),
]
Script = Annotated[bool, typer.Option("--script", help="Show the best kernel as TVMScript.")]
Trace = Annotated[bool, typer.Option("--trace", help="Show its trace, or its knobs.")]
Source = Annotated[bool, typer.Option("--source", help="Show its generated source.")]

WORKLOAD_HELP = "A spec such as matmul:512x512x512:f32, or file.py:name."


def load_tvm() -> None:
    with hidden("torch"):
        import tunespace.api  # noqa: F401


def resolved(
    target: str | None,
    lock: Path | None,
    rule_set: str | None,
    space: Path | None,
    only: list[str] | None,
    without: list[str] | None,
    settings: list[str] | None,
) -> Space:
    options: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for setting in settings or ():
        path, equals, value = setting.partition("=")
        owner, _, option = path.rpartition(".")
        if not (equals and owner and option):
            raise TunespaceError(
                f'cannot read --set "{setting}"; write OWNER.OPTION=VALUE, as in search.population=512'
            )
        options[owner.strip().lower()][option] = value
    search, numerics = options.pop("search", {}), options.pop("numerics", {})

    load_tvm()
    from tunespace.operations.tuning import search_options
    from tunespace.options import key
    from tunespace.space import resolve

    found = resolve(
        target,
        rule_set=rule_set,
        space=space,
        lock=lock,
        only=only,
        without=without,
        options=options,
        numerics=numerics,
    )
    found = replace(found, search={**found.search, **{key(k): v for k, v in search.items()}})
    search_options(found, {})  # a mistake in them is reported by whichever command reads the file
    return found


def texts(result: object, **wanted: bool) -> dict[str, str]:
    """Those of a result's script, trace and source that were asked for."""
    return {name: getattr(result, name) for name, asked in wanted.items() if asked}
