"""A space's description as a TOML file. Reading one needs no TVM, which may be what has to be installed."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tunespace.errors import TunespaceError
from tunespace.options import key
from tunespace.space.toml_files import read_toml

FORMAT = 2
"""Format 2 added `graph` and `installs`. A lock of format 1 gets the usual importers and graph passes."""

_HEADER = "# A tunespace lock: use it with --lock, and compare it with an environment by `tunespace lock --check`.\n"
_SHAPE = {
    "hash": str,
    "tvm": str,
    "backend": str,
    "single_family": str,
    "target": {"name": str, "attributes": dict},
    "numerics": dict,
    "plugins": dict,
    "components": list,
}
_PLUGIN = {"distribution": str, "version": str, "digest": str, "libraries": dict}
_COMPONENT = {"name": str, "kind": str, "plugin": str, "options": dict}


def lock_text(
    space_hash: str, description: Mapping[str, Any], tools: Mapping[str, str], installs: Mapping[str, str]
) -> str:
    import tomli_w

    def without_null(value: Any) -> Any:  # TOML has none
        if isinstance(value, Mapping):
            return {k: without_null(v) for k, v in value.items()}
        return [without_null(item) for item in value] if isinstance(value, list) else "none" if value is None else value

    pinned = {name: description[name] for name in (*_SHAPE, "graph") if name in description}
    document = {"format": FORMAT if "graph" in description else 1, "hash": space_hash, **pinned}
    document |= {"noted": dict(tools), **({"installs": dict(installs)} if "graph" in description else {})}
    return _HEADER + tomli_w.dumps(without_null(document))


def read_lock(path: Path) -> dict[str, Any]:
    def checked(table: Any, shape: Mapping[str, Any], where: str) -> dict[str, Any]:
        table = {key(k): v for k, v in table.items()} if isinstance(table, dict) else {}
        for name, kind in shape.items():
            if isinstance(kind, dict):
                table[name] = checked(table.get(name), kind, f"{where}{name}.")
            elif not isinstance(table.get(name), kind):
                raise TunespaceError(
                    f"{path} is not a whole lock: {where}{name} is missing or of the wrong type; restore the "
                    f"file, or write it again with `tunespace lock -o {path}`"
                )
        return table

    lock = checked(read_toml(path, "lock", FORMAT), _SHAPE, "")
    lock["plugins"] = {name: checked(plugin, _PLUGIN, f"plugins.{name}.") for name, plugin in lock["plugins"].items()}
    lock["components"] = [checked(component, _COMPONENT, "components.") for component in lock["components"]]
    if "graph" in lock:
        lock["graph"] = [
            checked(member, _COMPONENT, "graph.") for member in checked(lock, {"graph": list}, "")["graph"]
        ]
    for name in ("noted", "installs"):
        lock[name] = lock[name] if isinstance(lock.get(name), dict) else {}
    return lock


def members_of(description: Mapping[str, Any]) -> list[Any]:
    """The entry of each component in a lock, or in a space's description."""
    return [*description["components"], *description.get("graph", ())]
