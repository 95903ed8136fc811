"""The tensors that a model keeps between calls, and that its entry points share."""

import re
from collections.abc import Iterable, Mapping

import numpy as np

from tunespace.api import Arrays, Imported
from tunespace.errors import TunespaceError
from tunespace.kit import ops
from tunespace.runtime.model import INITIAL_STATE


def require_entry_names(names: Iterable[object]) -> None:
    for name in names:
        is_plain = isinstance(name, str) and re.fullmatch("[A-Za-z][A-Za-z0-9_]{0,63}", name)
        if not is_plain or name == INITIAL_STATE or str(name).startswith("tunespace"):
            raise TunespaceError(
                f"{name!r:.80} cannot name an entry point; use up to 64 letters, digits and underscores, and neither "
                f"{INITIAL_STATE} nor a name that starts with tunespace"
            )


def shared_state(entries: Mapping[str, Imported]) -> dict[str, ops.Value]:
    """The first value of each tensor of state. Entry points that have one of the same name have to agree on it."""
    state: dict[str, ops.Value] = {}
    for entry, imported in entries.items():
        for name, value in imported.state.items():
            first = state.setdefault(name, value)
            is_alike = (first.shape, first.dtype) == (value.shape, value.dtype)
            if not is_alike or (first is not value and _bytes_of(first) != _bytes_of(value)):
                raise TunespaceError(
                    f"{name} has another shape, type or first value in {entry} than in an earlier entry point; "
                    "export them all from one module, or give the buffers different names"
                )
    return state


def initial_graph(state: Mapping[str, ops.Value]) -> ops.Graph:
    """The graph of the function `INITIAL_STATE`. A tensor of zeros is made, and takes no room among the weights."""

    def first_value(value: ops.Value) -> ops.Value:
        is_zeros = not np.frombuffer(_bytes_of(value), "uint8").any()
        return ops.full(value.shape, 0, value.dtype) if is_zeros else value

    return ops.Graph({}, {name: first_value(value) for name, value in state.items()})


def initial_arrays(imported: Imported) -> Arrays:
    return {name: ops.contents_of(value) for name, value in imported.state.items()}


def _bytes_of(value: ops.Value) -> bytes:
    return ops.contents_of(value).tobytes()
