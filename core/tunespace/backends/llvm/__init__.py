"""CPUs, through the LLVM that is inside TVM."""

from dataclasses import dataclass

from tunespace.api import Backend, hookimpl
from tunespace.kit import LlvmBackend

TUNESPACE_API = 1
TUNESPACE_SOURCES = ("tunespace.api", "tunespace.kit")


@dataclass(frozen=True)
class HostBackend(LlvmBackend):
    """The back end of this machine's CPU, and of every LLVM target that has no other."""

    name: str = "llvm"

    detects = ("host",)
    is_generic = True


@hookimpl
def tunespace_backends() -> list[Backend]:
    return [HostBackend()]
