"""NVIDIA GPUs: the back end, and the named cards."""

from tunespace.api import Backend, NamedTarget, hookimpl
from tunespace.backends.cuda.backend import CudaBackend
from tunespace.backends.cuda.cards import CARDS

TUNESPACE_API = 1
TUNESPACE_SOURCES = ("tunespace.api", "tunespace.kit")


@hookimpl
def tunespace_backends() -> list[Backend]:
    return [CudaBackend()]


@hookimpl
def tunespace_targets() -> list[NamedTarget]:
    return CARDS
