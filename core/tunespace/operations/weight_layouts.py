"""Keep a library from storing a prepared weight once for each size that its function was tuned at."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from math import log

from tunespace.api import Preparation
from tunespace.errors import TunespaceError
from tunespace.graph.prepared_weights import identity_of
from tunespace.graph.sources import Model
from tunespace.operations.best import Lookup, guessed_result
from tunespace.runtime.result import Result, binary_of, configuration_of, linkable
from tunespace.search.knob_family import KnobFamily
from tunespace.workloads.workload import Workload

_RECORDS_TRIED = 8  # of each family at one size; further ones are seldom better than a neighbour's configuration


def layout_of(preparations: Sequence[Preparation]) -> frozenset[Hashable]:
    """A key that is equal for kernels of one function that take the same prepared tensors. It is empty for none."""
    return frozenset(map(identity_of, preparations))


def nearest_first(others: Iterable[Workload], workload: Workload) -> list[Workload]:
    """Other sizes of a workload's function, by the factor between their arithmetic and its own."""
    return sorted(others, key=lambda each: abs(log((1 + each.operations) / (1 + workload.operations))))


def with_shared_layouts(model: Model, chosen: Mapping[str, Result], lookup: Lookup) -> dict[str, Result]:
    """The results by fingerprint, changed so that each family prepares a function's weights in one way.

    That is the way that wins at most sizes. Any other size takes its best record that needs no further tensor, or else
    the configuration of the nearest size that has the layout. If neither passes its check, it keeps its winner.
    """
    chosen = dict(chosen)
    for function in (function for function in model.functions if len(function.variants) > 1 and function.weights):
        workloads = (each.workload for each in function.variants if each.workload.fingerprint in chosen)
        winners = {each: chosen[each.fingerprint] for each in sorted(workloads, key=lambda each: -each.operations)}
        layouts = {workload: _layout(result) for workload, result in winners.items()}
        for family in dict.fromkeys(result.family for result in winners.values()):
            own = [workload for workload, result in winners.items() if result.family == family and layouts[workload]]
            for shared, _ in Counter(layouts[workload] for workload in own).most_common(1):
                donors = {workload: winners[workload] for workload in own if layouts[workload] == shared}
                for workload in (workload for workload in own if workload not in donors):
                    others = _alternatives(workload, family, donors, lookup)
                    fitting = (result for result in others if _passes_with(shared, result))
                    chosen[workload.fingerprint] = next(fitting, winners[workload])
    return chosen


def _layout(result: Result) -> frozenset[Hashable]:
    with suppress(TunespaceError):  # a guess that cannot be lowered is reported when it is compiled
        return layout_of(linkable(result).preparations)
    return frozenset()


def _alternatives(
    workload: Workload, family: str, donors: Mapping[Workload, Result], lookup: Lookup
) -> Iterator[Result]:
    yield from (result for result in lookup.runners_up(workload, _RECORDS_TRIED) if result.family == family)
    for donor in nearest_first(donors, workload):
        space, own, recipe = configuration_of(donors[donor])
        bound = KnobFamily(own, workload.func)
        with suppress(ValueError):  # the rule may have had other options in the donor's space
            yield guessed_result(space, [own], workload, bound.candidate(bound.nearest(recipe)))


def _passes_with(shared: frozenset[Hashable], result: Result) -> bool:
    """Whether a result needs no prepared tensor besides the `shared` ones, and builds to code that is checked."""
    try:
        return layout_of(linkable(result).preparations) <= shared and bool(binary_of(result))
    except TunespaceError:
        return False
