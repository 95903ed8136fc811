"""Turns whatever a user calls a target into a `Target` with complete limits, and finds its back end."""

from tunespace.targets.lookup import TargetLike, backend_for, find_target, split_rule_options, target_names

__all__ = ["TargetLike", "backend_for", "find_target", "split_rule_options", "target_names"]
