"""Families of kernel rules. A candidate is one setting of the knobs."""

import json
import re
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import Any

import numpy as np
from tvm.tirx import PrimFunc

from tunespace.api import Declined, KernelRule, Knobs, KnobSpace, Lowered
from tunespace.errors import traceback_of
from tunespace.options import options_of
from tunespace.search.bound_family import BoundFamily, Candidate, Listing, Survey
from tunespace.space.outcomes import Failure, Verdict

MAX_SETTINGS = 1_000_000


@dataclass(frozen=True)
class _Table:
    verdict: Verdict
    ranked: list[tuple[float, Knobs]] = field(default_factory=list)
    """The allowed settings with their priors, the most promising first."""
    refusals: Counter[str] = field(default_factory=Counter)


class KnobFamily(BoundFamily):
    @property
    def _rule(self) -> KernelRule:
        rule = self.family.anchor
        assert isinstance(rule, KernelRule)
        return rule

    @cached_property
    def _match(self) -> Any:
        return self._rule.match(self.func, self.family.context)

    @cached_property
    def space(self) -> KnobSpace:
        space = self._rule.knobs(self._match, self.family.context)
        if not isinstance(space, KnobSpace):
            raise TypeError(f"knobs returned {space!r:.80}; return a KnobSpace")
        if prod(map(len, space.values.values())) > MAX_SETTINGS:
            raise ValueError(f"its knobs have more than {MAX_SETTINGS} combinations")
        return space

    @cached_property
    def table(self) -> _Table:
        name, block = self._rule.name, self.func.body.block.name_hint
        ranked, refusals = [], Counter[str]()
        if self.family.refusal:
            return _Table(Verdict(name, block, applied=False, reason=self.family.refusal))
        try:
            if isinstance(self._match, Declined):
                return _Table(Verdict(name, block, applied=False, reason=self._match.reason))
            if self._match is None or self._match is False:
                raise TypeError(f"match returned {self._match}; return Declined with a reason")
            for knobs in self.space.settings():
                if not (allowed := self.space.constraint(knobs)):
                    reason = allowed.reason if isinstance(allowed, Declined) else "the rule's constraint"
                    refusals[re.sub(r"\d{3,}", "N", reason)] += 1
                elif (prior := float(self.space.prior(knobs))) > 0:
                    ranked.append((prior, knobs))
                else:
                    raise ValueError(f"the prior of {knobs} is {prior}; it must be a positive time")
        except Exception as error:
            return _Table(Verdict(name, block, False, self.family.fault(self._rule, error), True, traceback_of(error)))
        if not ranked:
            why = "".join(f": {reason}" for reason, _ in refusals.most_common(1))
            return _Table(Verdict(name, block, False, f"no setting of its knobs is allowed{why}"), [], refusals)
        return _Table(Verdict(name, block, applied=True), sorted(ranked, key=lambda row: row[0]), refusals)

    @cached_property
    def survey(self) -> Survey:
        table = self.table
        space = self.space if table.ranked else KnobSpace({})
        size = len(table.ranked)
        offered = {name: list(values) for name, values in space.values.items()}
        positions = [[values.index(knobs[name]) for name, values in offered.items()] for _, knobs in table.ranked]
        priors = np.array([prior for prior, _ in table.ranked])
        listing = Listing(json.loads(json.dumps(offered)), np.array(positions, np.int32), priors)
        return Survey(size, True, [table.verdict], table.refusals, space.build_cost, space.stop_at_first_valid, listing)

    def listed(self, survey: Survey, index: int) -> Candidate | None:
        return None if survey.listing is None else self.candidate_for(survey.listing.knobs(index))

    def draw(self, seed: int, index: int) -> Candidate | Failure:
        return self.candidate_for(self.table.ranked[index][1])

    def adapt(self, recipe: str) -> Candidate:
        theirs = json.loads(recipe)["knobs"]
        settings = (knobs for _, knobs in self.table.ranked)
        return self.candidate_for(max(settings, key=lambda knobs: len(knobs.items() & theirs.items())))

    def candidate_for(self, knobs: Knobs) -> Candidate:
        recipe = json.dumps({"knobs": dict(knobs)}, sort_keys=True, separators=(",", ":"))
        return self.candidate(recipe)

    def describe(self, recipe: str) -> str:
        return "\n".join(f"{name} = {value!r}" for name, value in json.loads(recipe)["knobs"].items())

    @cached_property
    def _variant(self) -> str:
        return super()._variant + json.dumps(
            {"name": self._rule.name, **options_of(self._rule)}, sort_keys=True, default=str
        )

    def lower(self, recipe: str) -> Lowered:
        return self._lowered(self._match, self._allowed(recipe))

    def lower_range(self, recipe: str, func: PrimFunc) -> Lowered:
        """Lower a recipe for `func`, which is this function with run-time sizes that go up to its own."""
        knobs = self._allowed(recipe)
        if isinstance(match := self._rule.match(func, self.family.context), Declined):
            raise ValueError(f"{self._rule.name} declines sizes that vary: {match.reason}")
        return self._lowered(match, knobs)

    def nearest(self, recipe: str) -> str:
        """A recipe from another size if this one allows it, and otherwise the one that is most like it."""
        try:
            self._allowed(recipe)
        except ValueError:
            if not self.table.ranked:
                raise
            return self.adapt(recipe).recipe
        return recipe

    def _allowed(self, recipe: str) -> Knobs:
        if isinstance(self._match, Declined):
            raise ValueError(f"{self._rule.name} declines this function: {self._match.reason}")
        knobs: Knobs = json.loads(recipe)["knobs"]
        # A recipe may come from a stranger's store, and knobs end up in generated source.
        offered = self.space.values
        if knobs.keys() != offered.keys() or any(v not in offered[k] for k, v in knobs.items()):
            raise ValueError(f"{self._rule.name} does not offer the knobs {knobs}")
        if not self.space.constraint(knobs):
            raise ValueError(f"{self._rule.name} does not allow the knobs {knobs}")
        return knobs

    def _lowered(self, match: Any, knobs: Knobs) -> Lowered:
        lowered = self._rule.lower(match, knobs, self.family.context)
        if not isinstance(lowered, Lowered):
            raise TypeError(f"lower returned {lowered!r:.80}; return a Lowered")
        return lowered
