"""Components that only give a name to a choice: a target, or a selection of other components."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from tunespace.api.component import Component


@dataclass(frozen=True)
class NamedTarget(Component):
    """A target that users can ask for by name."""

    kind: ClassVar[str] = "target"
    attributes: Mapping[str, Any] = field(default_factory=dict)
    """The target's attributes, in the form of `Target.attributes`."""
    rule_set: str | None = None
    """The rule set that this target uses unless the user names another."""


@dataclass(frozen=True)
class RuleSet(Component):
    """A named selection of components, with options for them and for the search."""

    kind: ClassVar[str] = "rule set"
    components: tuple[str, ...] = ()
    """Names of components, or of whole plugins."""
    options: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """Option values by component name."""
    search: Mapping[str, Any] = field(default_factory=dict)
    """Defaults for the search options."""
    ordered: bool = False
    """If true, all the components form one family in the order given, as they do in stock MetaSchedule."""
