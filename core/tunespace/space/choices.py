"""What a user asks of the resolver, in a space file or in arguments."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tunespace.errors import TunespaceError, unknown
from tunespace.options import key, with_options
from tunespace.space.registry import spelling
from tunespace.space.toml_files import read_toml

FORMAT = 1
"""The newest version of the space file. A file that states none is version 1."""

_TABLES = ("options", "numerics", "search")


@dataclass(frozen=True)
class Choices:
    rule_set: str | None = None
    only: tuple[str, ...] = ()
    without: tuple[str, ...] = ()
    options: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    numerics: Mapping[str, Any] = field(default_factory=dict)
    search: Mapping[str, Any] = field(default_factory=dict)

    def then(self, later: "Choices") -> "Choices":
        """These choices, overruled by `later` wherever both speak."""
        options: dict[str, dict[str, Any]] = {}
        for name, values in (*self.options.items(), *later.options.items()):
            options[spelling(name)] = _merged(options.get(spelling(name), {}), values, f"the options of {name}")
        return Choices(
            later.rule_set or self.rule_set,
            later.only or self.only,
            self.without + later.without,
            options,
            _merged(self.numerics, later.numerics, "numerics"),
            _merged(self.search, later.search, "search"),
        )


def _merged(earlier: Mapping[str, Any], later: Any, what: str) -> dict[str, Any]:
    if not isinstance(later, Mapping):
        raise TunespaceError(f"{what} must be a table of names and values, not {later!r:.60}")
    return {key(k): v for k, v in (*earlier.items(), *later.items())}


def read_space_file(path: Path) -> Choices:
    table = read_toml(path, "space file", FORMAT)
    for name in table:
        if name not in Choices.__dataclass_fields__:
            raise unknown(f"key in space file {path}:", name, ["format", *Choices.__dataclass_fields__])
        if name in _TABLES and not isinstance(table[name], dict):
            raise TunespaceError(f"space file {path}: {name} must be a table, written [{name}]")
    return Choices().then(with_options(Choices(), table, f"space file {path}"))
