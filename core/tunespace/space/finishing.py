"""Apply a family's postprocessors to a schedule, and its mutators to a trace."""

import random

from tvm.s_tir import Schedule, Trace

from tunespace.api import Declined
from tunespace.errors import traceback_of
from tunespace.space.family import Family
from tunespace.space.outcomes import Failure


def finish(family: Family, sch: Schedule) -> Failure | None:
    """Run the postprocessors, up to the first that rejects the schedule."""
    for postproc in family.postprocs:
        try:
            answer = postproc.apply(sch, family.context)
            if answer is not None and not isinstance(answer, Declined):
                raise TypeError(f"it returned {answer!r:.80}; return None, or Declined with a reason")
        except Exception as error:
            return Failure("rejected", family.fault(postproc, error), postproc.name, traceback_of(error), is_fault=True)
        if answer is not None:
            return Failure("rejected", answer.reason, postproc.name)
    return None


def mutate(family: Family, trace: Trace, rng: random.Random) -> Trace | None:
    """Draw mutators by weight until one finds something to change."""
    remaining = [mutator for mutator in family.mutators if mutator.weight > 0]
    while remaining:
        (mutator,) = rng.choices(remaining, [mutator.weight for mutator in remaining])
        try:
            changed = mutator.apply(trace, rng, family.context)
            if changed is not None and not isinstance(changed, Trace):
                raise TypeError(f"it returned {changed!r:.80}; return a trace, or None")
        except Exception as error:
            raise RuntimeError(family.fault(mutator, error)) from error
        if changed is not None:
            return changed
        remaining.remove(mutator)
    return None
