"""A compiled kernel as object code, which the linker resolves by name."""

import tempfile
from pathlib import Path

import tvm


def as_object(module: tvm.runtime.Module) -> tvm.runtime.Module:
    """TVM would run LLVM modules each by itself, unable to call one another. An object makes it link them all."""
    with tempfile.TemporaryDirectory(prefix="tunespace-") as folder:
        path = str(Path(folder, "kernel.o"))
        module.write_to_file(path)
        linkable = tvm.runtime.load_static_library(path, [])
    for device_code in module.imports:
        linkable.import_module(device_code)
    return linkable
