"""The hooks through which a plugin contributes. Each returns all that the plugin has, for every target."""

# mypy: disable-error-code="empty-body"
from collections.abc import Sequence

import pluggy

from tunespace.api.backend import Backend
from tunespace.api.graph_pass import GraphPass
from tunespace.api.importer import Importer
from tunespace.api.intrinsics import IntrinGroup
from tunespace.api.kernel_rule import KernelRule
from tunespace.api.operator import Operator
from tunespace.api.presets import NamedTarget, RuleSet, ShippedRecords
from tunespace.api.rules import Mutator, Postproc, ScheduleRule

API_VERSION = 1
"""A plugin states the version it was written for, as `TUNESPACE_API = 1` in its entry module."""

hookimpl = pluggy.HookimplMarker("tunespace")
_hookspec = pluggy.HookspecMarker("tunespace")

Rule = ScheduleRule | KernelRule


@_hookspec
def tunespace_rules() -> Sequence[Rule]:
    """Schedule rules and kernel rules."""


@_hookspec
def tunespace_postprocs() -> Sequence[Postproc]:
    """Postprocessors: they finish a sampled schedule, or reject it with a reason."""


@_hookspec
def tunespace_mutators() -> Sequence[Mutator]:
    """Mutators, each with its weight."""


@_hookspec
def tunespace_intrin_groups() -> Sequence[IntrinGroup]:
    """Tensor intrinsic groups."""


@_hookspec
def tunespace_targets() -> Sequence[NamedTarget]:
    """Named targets with true hardware limits."""


@_hookspec
def tunespace_rule_sets() -> Sequence[RuleSet]:
    """Named selections of components."""


@_hookspec
def tunespace_backends() -> Sequence[Backend]:
    """How a kind of device is detected, compiled for and timed."""


@_hookspec
def tunespace_importers() -> Sequence[Importer]:
    """Readers of model formats."""


@_hookspec
def tunespace_graph_passes() -> Sequence[GraphPass]:
    """Rewrites of a model's graph."""


@_hookspec
def tunespace_operators() -> Sequence[Operator]:
    """Kinds of workload that a spec can name."""


@_hookspec
def tunespace_records() -> Sequence[ShippedRecords]:
    """Stores that the plugin's author has tuned, which spare its users the tuning."""
