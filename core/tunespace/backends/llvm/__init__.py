"""CPUs, through the LLVM that is inside TVM."""

from tunespace.api import Backend, hookimpl
from tunespace.backends.llvm.backend import LlvmBackend

TUNESPACE_API = 1
TUNESPACE_SOURCES = ("tunespace.api", "tunespace.kit")


@hookimpl
def tunespace_backends() -> list[Backend]:
    return [LlvmBackend()]
