"""Linux keeps the tile registers from a process until it asks for them, and kills one that uses them unasked."""

import ctypes
import os

import tvm.tirx.script.builder as T
from tvm import tirx

from tunespace.api import Declined

_ARCH_PRCTL = 158  # the number of the system call on x86-64
_GET_SUPPORTED, _REQUEST_PERMISSION = 0x1021, 0x1023
_TILE_DATA = 18  # the number of the tile registers among the processor's state components

_REFUSED = (
    "this kernel needs AMX, and Linux refused the process its tile registers. That takes a processor with AMX, "
    "Linux 5.16 or later, and no thread with a signal stack too small for the tiles"
)


def linux_offers_tiles() -> bool | Declined:
    """Whether this machine's Linux can grant the tile registers. Asking changes nothing in the process."""
    components = ctypes.c_uint64()
    syscall = ctypes.CDLL(None, use_errno=True).syscall
    if syscall(ctypes.c_long(_ARCH_PRCTL), ctypes.c_long(_GET_SUPPORTED), ctypes.byref(components)):
        why = os.strerror(ctypes.get_errno())
        return Declined(f"this machine's Linux does not say that it supports AMX ({why}); needs 5.16 or later")
    return bool(components.value >> _TILE_DATA & 1) or Declined("this machine's Linux has AMX turned off")


def request_tiles() -> None:
    """In TVM's IR builder: ask for the tile registers, and end the function with an error if Linux refuses.

    The kernel asks in every call. A repeated request is one short system call, and the library then needs no state.
    """
    arguments = (tirx.const(number, "int64") for number in (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA))
    status = T.Bind(tirx.call_extern("int64", "syscall", *arguments))
    with T.Assert(tirx.EQ(status, tirx.const(0, "int64")), _REFUSED):
        T.evaluate(0)
