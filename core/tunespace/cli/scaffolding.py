"""A new plugin project, from the templates in `templates/`."""

import keyword
import re
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import jinja2

from tunespace.errors import TunespaceError, unknown

_TRANSPOSE = "transpose:2048x2048:f32"
_WORKLOADS = {"rule": _TRANSPOSE, "cpp": _TRANSPOSE, "intrinsic": "matmul:256x256x256:f32", "kernel": _TRANSPOSE}
_WORKLOADS |= {"pass": "{plugin}_gated:512x2048:f32", "accelerator": "matmul:128x128x256:f32"}
_RESERVED = {"builtin", "local", "search", "numerics", "api"}


@dataclass(frozen=True)
class Project:
    plugin: str
    folder: Path
    files: list[str]
    workload: str
    """A workload that the new plugin has candidates for."""
    target: str
    """The target that it has them for."""


def write_project(folder: Path, kind: str) -> Project:
    if kind not in _WORKLOADS:
        raise unknown("kind of plugin", kind, _WORKLOADS)
    plugin = folder.name.lower().replace("-", "_").removeprefix("tunespace_")
    if not re.fullmatch(r"[a-z][a-z0-9]*(_[a-z0-9]+)*", plugin) or keyword.iskeyword(plugin) or len(plugin) > 60:
        raise TunespaceError(
            f'"{folder.name}" cannot name a plugin; use letters, digits and hyphens, starting with a letter'
        )
    if plugin in _RESERVED | {entry.name for entry in metadata.entry_points(group="tunespace")}:
        raise TunespaceError(f'the name "{plugin}" is taken; choose another')
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise TunespaceError(f"{folder} already exists; choose another name, or move it away")

    package = f"tunespace_{plugin}"
    files = {
        "pyproject.toml": "pyproject.toml.j2",
        "README.md": "README.md.j2",
        f"src/{package}/__init__.py": f"{kind}.py.j2",
        f"tests/test_{plugin}.py": "test_pass.py.j2" if kind == "pass" else "test.py.j2",
        **({f"src/{package}/model.c": "model.c.j2"} if kind == "accelerator" else {}),
    }
    if kind == "cpp":
        files |= {
            "CMakeLists.txt": "CMakeLists.txt.j2",
            "src/rule.cc": "rule.cc.j2",
            "src/tunespace.h": "tunespace.h.j2",
        }
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("tunespace.cli"),
        undefined=jinja2.StrictUndefined,
        keep_trailing_newline=True,
        trim_blocks=True,
    )
    workload = _WORKLOADS[kind].format(plugin=plugin)
    values = {"plugin": plugin, "dashed": plugin.replace("_", "-"), "package": package, "kind": kind}
    values["target"] = target = f"{values['dashed']}/npu" if kind == "accelerator" else "host"
    try:
        for name, template in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(templates.get_template(template).render(values, workload=workload))
    except OSError as error:
        raise TunespaceError(f"cannot write {folder}: {error.strerror}; check the path") from None
    return Project(plugin, folder, list(files), workload, target)
