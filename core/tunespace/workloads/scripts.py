"""Workloads from Python files. Such a file is code, and loading it runs it."""

import inspect
import linecache
import re
import sys
import traceback
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle
import tvm

from tunespace.errors import TunespaceError, summary, unknown
from tunespace.textfiles import read_text

_TUNABLE = (tvm.tirx.PrimFunc, tvm.IRModule)
_RENAMES = {
    r"import.*\btir\b|\btvm\.(script\.)?tir\b": "tir is now tirx, as in: from tvm.script import tirx as T",
    r"\.prim_func(?!\(.*s_tir)": "@T.prim_func is now @T.prim_func(s_tir=True)",
    r"\bT\.block\(": "T.block is now T.sblock",
    r"(?s)\A(?=.*\bT\.block\().*\bT\.alloc_buffer\(": "T.alloc_buffer is now T.sblock_alloc_buffer",
    r"\bT\.block_attr\(": "T.block_attr is now T.sblock_attr",
    r"\bT\.match_buffer\(": "a parameter's type is now written in place, as in A: T.Buffer((8,), 'float32')",
    r"\btir\.noalias": '"tir.noalias" is now "tirx.noalias"',
    r"\.get_block\(": "get_block is now get_sblock",
    r"\btvm\.meta_schedule|from tvm import.*\b(meta_schedule|dlight)": "meta_schedule and dlight are now in tvm.s_tir",
}


def split_script(text: str) -> tuple[Path, str] | None:
    """Split `file.py:name` into the path and the name, which may be empty. Other text gives None."""
    found = re.fullmatch(r"(.+\.py)(?::\s*(\w*))?", text.strip(), re.IGNORECASE)
    return found and (Path(found[1]).expanduser(), found[2] or "")


def script_names(path: Path) -> dict[str, Any]:
    return {k: v for k, v in vars(_run(path, read_text(path, "Python file"))).items() if k[0] != "_"}


def function_from_script(text: str) -> Any:
    """Run the file of `file.py:name`, and return the object that has the name."""
    path, name = split_script(text) or (Path(), "")
    if not name:
        raise TunespaceError(f'cannot read "{text}"; write file.py:NAME')
    if name not in (names := script_names(path)):
        raise unknown(f"function in {path}:", name, [k for k, v in names.items() if inspect.isfunction(v)])
    return names[name]


def from_script(path: Path, name: str, is_a_model: Callable[[Any], bool] = lambda _: False) -> Any:
    """A PrimFunc, an IRModule, or else an object that `is_a_model` accepts."""
    names = script_names(path)
    offered = [k for k, v in names.items() if isinstance(v, _TUNABLE) or _takes_nothing(v, path)]
    if not name:
        if len(offered) != 1:
            raise TunespaceError(f"write {path}:NAME, where NAME is one of: {', '.join(offered) or 'none found'}")
        name = offered[0]
    if name not in names:
        raise unknown(f"function in {path}:", name, offered)
    found = names[name]
    if callable(found) and not isinstance(found, _TUNABLE):
        try:
            found = found()
        except (Exception, SystemExit) as error:
            raise _failure(f"calling {name}() in {path}", error, path) from None
    if not isinstance(found, _TUNABLE) and not is_a_model(found):
        raise TunespaceError(
            f"{path}:{name} gives a {type(found).__name__}; it must be a PrimFunc, an IRModule, or a function "
            "without arguments that returns one"
        )
    return found


@cache
def _run(path: Path, text: str) -> ModuleType:
    file = str(path.resolve())
    module = ModuleType(f"tunespace_workload_{len(sys.modules)}")
    module.__file__ = file
    # TVMScript parses a function from its source, which it finds through these two tables.
    sys.modules[module.__name__] = module
    cloudpickle.register_pickle_by_value(module)  # workers cannot import it
    linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
    sys.path.insert(0, folder := str(path.resolve().parent))  # as `python file.py` would
    try:
        exec(compile(text, file, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        raise _failure(f"running {path}", error, path) from None
    finally:
        sys.path.remove(folder)
    return module


def _takes_nothing(value: Any, path: Path) -> bool:
    if not inspect.isfunction(value) or value.__code__.co_filename != str(path.resolve()):
        return False
    return all(parameter.default is not parameter.empty for parameter in inspect.signature(value).parameters.values())


def _failure(doing: str, error: BaseException, path: Path) -> TunespaceError:
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if frame.filename == str(path.resolve())]
    where = f" at line {lines[-1]}" if lines else ""
    text = "".join(linecache.getlines(str(path.resolve())))
    renames = [f"\n  {advice}" for pattern, advice in _RENAMES.items() if re.search(pattern, text)]
    older = "".join(["; it has names from an older TVM:", *renames]) if renames else ""
    return TunespaceError(f"{doing} failed{where}: {type(error).__name__}: {summary(error)}{older}")
