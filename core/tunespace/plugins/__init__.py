"""Finds the installed plugins and asks each for its components.

The result does not depend on install order, and one broken plugin does not take the others down.
"""

from tunespace.plugins.registry import Plugin, Registry, installed

__all__ = ["Plugin", "Registry", "installed"]
