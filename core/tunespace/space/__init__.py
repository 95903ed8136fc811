"""The resolver: from installed plugins, a target and the user's choices to a `Space` of families."""

from tunespace.space.resolver import resolve, restore
from tunespace.space.space import Space

__all__ = ["Space", "resolve", "restore"]
