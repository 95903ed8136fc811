"""A digest of a plugin's source that is the same wherever and however the plugin is installed."""

import hashlib
from collections.abc import Container, Iterable
from pathlib import Path
from types import CodeType, FunctionType, ModuleType

# Files that an installation or an editor makes, and that would differ from one machine to the next.
_BUILT_HERE = {".pyc", ".pyo", ".so", ".dylib", ".dll", ".pyd", ".o", ".a", ".cubin", ".swp"}


def source_digest(*modules: ModuleType, without: Container[Path] = ()) -> str:
    """A hash of each module's file, or of every source and template file of a package, `without` some of them."""
    digest = hashlib.sha256()
    for module in modules:
        file = Path(module.__file__ or "")
        paths = file.parent.rglob("*") if hasattr(module, "__path__") else [file]
        for name, path in sorted((path.relative_to(file.parent).as_posix(), path) for path in paths):
            hidden = any(part.startswith(".") or part == "__pycache__" for part in name.split("/"))
            if path.is_file() and not hidden and path.suffix not in _BUILT_HERE and path.resolve() not in without:
                content = path.read_bytes().replace(b"\r\n", b"\n")  # a checkout may have changed line ends
                digest.update(f"{name}\0{len(content)}\0".encode() + content)
    return digest.hexdigest()[:32]


def class_digest(classes: Iterable[type]) -> str:
    """A hash of the compiled methods of classes that have no file, such as those of a notebook."""

    def parts(code: CodeType) -> list[object]:
        # A set's order follows the hash seed.
        plain = (sorted(map(repr, value)) if isinstance(value, frozenset) else value for value in code.co_consts)
        constants = (parts(value) if isinstance(value, CodeType) else value for value in plain)
        return [code.co_code, code.co_names, *constants]

    methods = [
        (cls.__qualname__, name, parts(value.__code__))
        for cls in classes
        for name, value in vars(cls).items()
        if isinstance(value, FunctionType) and not name.startswith("__")
    ]
    return hashlib.sha256(repr(methods).encode()).hexdigest()[:32]
