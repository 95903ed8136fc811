"""Which of the installed components enter a space, and why each of the others does not."""

from collections.abc import Iterable
from dataclasses import dataclass

from tunespace.api import (
    Component,
    Declined,
    IntrinGroup,
    KernelRule,
    Mutator,
    Postproc,
    RuleSet,
    ScheduleRule,
    Target,
)
from tunespace.errors import TunespaceError, summary, unknown
from tunespace.families.family import is_anchor
from tunespace.options import with_options
from tunespace.plugins import Registry
from tunespace.plugins.registry import spelling
from tunespace.space.choices import Choices
from tunespace.space.grouping import family_name, joins

SELECTABLE = (ScheduleRule, KernelRule, Postproc, Mutator, IntrinGroup)


@dataclass(frozen=True)
class Selection:
    components: list[Component]
    """With their options set. For an ordered rule set, in its order."""
    left_out: dict[str, str]
    """The reason, by name."""


def select(registry: Registry, target: Target, choices: Choices, rule_set: RuleSet | None) -> Selection:
    pool: dict[str, Component] = {x.name: x for x in registry.of_type(Component) if isinstance(x, SELECTABLE)}
    for name, options in choices.options.items():
        component = registry.component(name)
        if component is None or component.name not in pool:
            raise unknown("component", name, pool, "tunespace plugins")
        pool[component.name] = with_options(component, options, component.name)

    left_out = {x.name: "is not named by the rule set or by --only" for x in pool.values()}
    if rule_set is not None and rule_set.ordered:
        names = _expand(rule_set.components, registry, pool)
    else:
        names = [x.name for x in pool.values() if not x.opt_in]
        names = _narrow(names, _expand(rule_set.components if rule_set else (), registry, pool), pool)
    names = _narrow(names, _expand(choices.only, registry, pool, among=names), pool)
    banned = _expand(choices.without, registry, pool, among=pool)
    left_out.update(dict.fromkeys(banned, "is left out by --without"))

    chosen: dict[str, Component] = {}

    def admit(name: str, path: tuple[str, ...] = ()) -> bool:
        """Add a component with all that it requires, if the target can have them."""
        component = pool[name]
        if name in chosen or name in path:
            return True
        if not (served := _serves(component, target, registry)):
            left_out[name] = served.reason if isinstance(served, Declined) else "does not serve the target"
            return False
        for needed in component.requires:
            if needed in banned:
                raise TunespaceError(f"{name} requires {needed}; leave out both, or neither")
            if needed not in pool or not admit(needed, (*path, name)):
                left_out[name] = f"requires {needed}, which {left_out.get(needed, 'is not installed')}"
                return False
        chosen[name] = component
        return True

    for name in names:
        if name not in banned:
            admit(name)
    for rule in [x for x in chosen.values() if isinstance(x, ScheduleRule) and x.needs_intrinsics]:
        groups = [x for x in pool.values() if isinstance(x, IntrinGroup) and joins(x, rule, registry)]
        if not any(x.name in chosen for x in groups):
            reasons = "; ".join(dict.fromkeys(left_out[x.name] for x in groups))
            left_out[rule.name] = f"has no intrinsic group for the target: {reasons or 'none is installed'}"
            del chosen[rule.name]
    for component in list(chosen.values()):
        for replaced in filter(chosen.__contains__, component.replaces):
            del chosen[replaced]
            left_out[replaced] = f"is replaced by {component.name}"
    position = {name: i for i, name in enumerate(names)}
    components = sorted(chosen.values(), key=lambda x: position.get(x.name, len(names)))
    return Selection(components, {k: v for k, v in left_out.items() if k not in chosen})


def _serves(component: Component, target: Target, registry: Registry) -> bool | Declined:
    try:
        return component.serves(target)
    except Exception as error:
        return Declined(f"{registry.owner(component)} failed in serves: {type(error).__name__}: {summary(error)}")


def _narrow(names: list[str], wanted: list[str], pool: dict[str, Component]) -> list[str]:
    """Naming some anchors drops the other anchors; naming some of a plugin's groups, the other groups."""
    some_anchor = any(is_anchor(pool[x]) for x in wanted)
    some_group = any(isinstance(pool[x], IntrinGroup) for x in wanted)

    def competes(component: Component) -> bool:
        return (some_anchor and is_anchor(component)) or (some_group and isinstance(component, IntrinGroup))

    return list(dict.fromkeys([x for x in names if x in wanted or not competes(pool[x])] + wanted))


def _expand(
    given: Iterable[str], registry: Registry, pool: dict[str, Component], among: Iterable[str] = ()
) -> list[str]:
    """Component names, for names of components, plugins and families.

    A plugin stands for those of its components that are `among` these, or else for its usual ones.
    """
    among = set(among)
    families = {spelling(family_name(x, registry)): x.name for x in pool.values() if is_anchor(x)}
    names = []
    for name in given:
        component, plugin = registry.component(name), registry.plugin(name)
        if plugin is not None and plugin.error:
            if among != pool.keys():
                raise TunespaceError(f"{plugin} failed to load: {plugin.error}")
        elif plugin is not None:
            own = [x for x in plugin.components if x.name in pool]
            names += [x.name for x in own if x.name in among] or [x.name for x in own if not x.opt_in]
        elif component is not None and component.name in pool:
            names.append(component.name)
        elif spelling(name) in families:
            names.append(families[spelling(name)])
        else:
            known = [*pool, *(x.name for x in registry.plugins)]
            raise unknown("plugin or component", name, known, "tunespace plugins")
    return list(dict.fromkeys(names))
