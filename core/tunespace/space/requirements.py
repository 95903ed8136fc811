"""The pins that rebuild a lock's environment. Working them out needs no TVM."""

import json
import re
from collections.abc import Mapping
from importlib import metadata
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from tunespace.environment import SUPPORTED_TVM, version_of
from tunespace.errors import TunespaceError

_UNLOCKED = ("apache-tvm-ffi", "xgboost-cpu", "xgboost")  # no part of a space's identity, and still wanted as they were


def installs_of(description: Mapping[str, Any]) -> dict[str, str]:
    """What a lock notes about this environment, by distribution: the URL that it came from, or else its version."""
    urls = {name: f"@ {url}" for name in _versions(description) if (url := _url_of(name))}
    return dict(sorted({**{name: f"=={found}" for name in _UNLOCKED if (found := version_of(name))}, **urls}.items()))


def requirements_of(lock: Mapping[str, Any]) -> list[str]:
    """One line of a requirements file for each distribution, and a comment for what pip cannot install."""
    pins = {name: f"=={version}" for name, version in _versions(lock).items()}
    if not lock["installs"]:  # release 0.1 noted no URL, but what is installed at the same version may still have one
        pins |= {
            name: f"@ {url}" for name, pin in pins.items() if pin == f"=={version_of(name)}" and (url := _url_of(name))
        }
        pins["apache-tvm-ffi"] = str(SUPPORTED_TVM[1].specifier)
        pins |= {"xgboost-cpu": f"=={lock['noted']['xgboost']}"} if "xgboost" in lock["noted"] else {}
    lines = [_line(name, str(pin)) for name, pin in sorted({**pins, **lock["installs"]}.items())]
    if "local" in lock["plugins"]:
        lines.append("# The lock also has components from no package; pass those to `resolve` again.")
    if "compiler" in lock["noted"]:
        lines.append(f"# The compiler was {' '.join(str(lock['noted']['compiler']).split())}.")
    return lines


def _versions(description: Mapping[str, Any]) -> dict[str, str]:
    versions = {"apache-tvm": description["tvm"]}
    for plugin in (plugin for name, plugin in description["plugins"].items() if name != "local"):
        versions |= {plugin["distribution"]: plugin["version"], **plugin["libraries"]}
    return {canonicalize_name(name): version for name, version in versions.items() if version != "absent"}


def _url_of(name: str) -> str | None:
    """Where pip got a distribution, if that was a repository or a remote archive. PEP 610 has pip write this down."""
    found = next(iter(metadata.distributions(name=name)), None)
    origin = json.loads((found and found.read_text("direct_url.json")) or "{}")
    fragments = [f"subdirectory={origin['subdirectory']}"] if "subdirectory" in origin else []
    if "vcs_info" in origin:
        url = f"{origin['vcs_info']['vcs']}+{origin['url']}@{origin['vcs_info']['commit_id']}"
    elif "archive_info" in origin and not origin["url"].startswith("file:"):
        url, fragments = origin["url"], [*filter(None, [origin["archive_info"].get("hash")]), *fragments]
    else:
        return None
    return "#".join(filter(None, [url, "&".join(fragments)]))


def _line(name: str, pin: str) -> str:
    """One requirement. A lock may be a stranger's, and a requirements file can also hold options for pip."""
    line = f"{name} {pin}" if pin.startswith("@") else f"{name}{pin}"
    try:
        if re.fullmatch(r"[\w.-]+( @ |[=<>])[^\s\\]+", line, re.ASCII):
            Requirement(line)
            return line
    except InvalidRequirement:
        pass
    raise TunespaceError(f"the lock pins {line!r:.80}, which is no requirement; restore the file")
