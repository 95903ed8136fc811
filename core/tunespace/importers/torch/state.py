"""The buffers that programs change in place. They are the model's state, in every program that has them."""

from collections.abc import Mapping, Sequence
from typing import Any

from tunespace.importers.torch.programs import FlatProgram
from tunespace.importers.torch.tensors import has_data, place_of
from tunespace.kit import TunespaceError


def state_names(programs: Sequence[FlatProgram]) -> list[dict[str, str]]:
    """For each program: the name of each buffer that is state, by the name that the program itself has for it.

    Two programs share a buffer if it is one tensor, or else if both have the same name for it.
    """
    tensors = [{name: tensor for name, tensor in each.weights.values() if has_data(tensor)} for each in programs]
    by_place: dict[Any, str] = {}
    for program, own in zip(programs, tensors, strict=True):
        for name in (name for name in program.changed if name in own):
            by_place.setdefault(place_of(own[name]), name)
    changed = {name for program in programs for name in program.changed}
    names = [
        {name: by_place.get(place_of(x), name) for name, x in own.items() if name in changed or place_of(x) in by_place}
        for own in tensors
    ]
    for own, state in zip(tensors, names, strict=True):
        _require_apart(own, state)
    return names


def _require_apart(tensors: Mapping[str, Any], state: Mapping[str, str]) -> None:
    """Refuse a buffer whose changes would also show in another, since the graph has no word for that."""
    owners = {tensors[name].untyped_storage().data_ptr(): name for name in state if tensors[name].numel()}
    for name, tensor in tensors.items():
        if (owner := owners.get(tensor.untyped_storage().data_ptr(), name)) != name:
            raise TunespaceError(
                f"{owner} is changed in place, and shares its memory with {name}; give each a tensor of its own"
            )
