"""What every operation settles before it starts work."""

from typing import Any

from tunespace.errors import TunespaceError
from tunespace.plugins import installed
from tunespace.space import Space, resolve
from tunespace.targets import TargetLike, find_target

CHOICES = ("lock", "rule_set", "only", "without", "options", "numerics", "components")
"""The keywords of `resolve` that other operations pass on."""


def space_for(target: TargetLike | Space | None, space: Any, **choices: Any) -> Space:
    """Either argument may already be a Space; `space` may also be a space file."""
    given = {k: v for k, v in choices.items() if v}
    ready = next((x for x in (space, target) if isinstance(x, Space)), None)
    if ready is None:
        assert not isinstance(target, Space)
        return resolve(target, space=space, **given)
    if given or (ready is target and space is not None):
        raise TunespaceError(f"a Space is already resolved; pass {', '.join(given) or 'space'} to resolve instead")
    if (
        target is not None
        and not isinstance(target, Space)
        and find_target(target, installed()).key != ready.target.key
    ):
        raise TunespaceError(f"the space was resolved for {ready.target.name}, not {target}; leave target out")
    return ready
