"""Reading the TOML files that state their format's version: space files and locks."""

import tomllib
from pathlib import Path
from typing import Any

from tunespace.errors import TunespaceError
from tunespace.options import key
from tunespace.textfiles import read_text


def read_toml(path: Path, what: str, newest: int) -> dict[str, Any]:
    """Read a TOML file and check its `format`. Returns the rest of its top-level table."""
    try:
        table = {key(k): v for k, v in tomllib.loads(read_text(path, what)).items()}
    except RecursionError:
        raise TunespaceError(f"{what} {path} is nested too deeply") from None
    except ValueError as error:
        raise TunespaceError(f"{what} {path} is not valid TOML: {error}") from None
    version = str(table.pop("format", 1)).strip()
    if version not in map(str, range(1, newest + 1)):
        raise TunespaceError(f"{what} {path} has format {version}; this tunespace reads up to {newest}, so upgrade it")
    return table
