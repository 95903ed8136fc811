"""How a back end runs kernels where TVM's runtime cannot: on a simulator, an emulator or a bare board."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tunespace.api.component import Declined

if TYPE_CHECKING:
    from tunespace.api.backend import Binary


@dataclass(frozen=True)
class Execution:
    """One run of a kernel. It states either `seconds` or `cycles`."""

    arguments: Sequence[Any]
    """The arguments as the kernel left them, in order. None stands for an input that was not read back."""
    seconds: float | None = None
    cycles: int | None = None


class DeviceRunner:
    """Takes a binary and arrays, and gives the outputs and a time. Its results are checked against the host's."""

    is_deterministic: bool = False
    """If true, a kernel always takes the same time, so it is never run again to be timed, and several run at once."""
    hertz: float | None = None
    """The clock rate that turns cycles into seconds. A runner that counts cycles has to state it."""

    def run(self, binary: Binary, arguments: Sequence[Any]) -> Execution:
        """Run the kernel on NumPy arrays and numbers: one for each parameter, outputs included.

        The arrays are the runner's to change. An exception is recorded as the kernel's crash.
        """
        raise NotImplementedError

    def cycle_counter(self, library: Path) -> Callable[[], int] | Declined:
        """For a model's library that this process has loaded: a function that reads the cycles it has taken so far."""
        return Declined("its runner times single kernels only")
