"""The graph pass. It proposes subgraphs that look like attention, and a kernel rule decides by reading their TIR."""

from collections.abc import Mapping
from dataclasses import dataclass

from tunespace.api import Declined, GraphPass, PassContext, Phase, Target
from tunespace.kit import ops
from tunespace.kit.ops import Graph, Value
from tunespace_attention.graph.sites import Site, ends_of_products, site_ending_at
from tunespace_attention.graph.subgraph import Subgraph, rotation_of
from tunespace_attention.reading import NOT_IN_PLACE

_RULES = {"cuda": ("attention-mma", "attention-wgmma"), "llvm": ("attention-cpu",)}
_ABSENT = "is not in the space"


@dataclass(frozen=True)
class ClaimAttention(GraphPass):
    """Keep two products and the softmax between them as one kernel, with the views and masks around them."""

    name: str = "claim-attention"

    phase = Phase.MAIN

    def serves(self, target: Target) -> bool | Declined:
        return target.kind in _RULES or Declined("needs an NVIDIA GPU or a CPU")

    def apply(self, graph: Graph, context: PassContext) -> Graph | Declined:
        # `rewritten` offers copies of the values in this same order, but does not say who reads them.
        ends, originals = ends_of_products(graph), iter(graph.values())

        def claim(value: Value, readers: Mapping[Value, int]) -> Value | None:
            site = site_ending_at(value) if next(originals) in ends else None
            return None if site is None else _claimed(site, readers, context)

        result = ops.rewritten(graph, claim)
        return Declined("finds no attention") if result is graph else result


def _claimed(site: Site, readers: Mapping[Value, int], context: PassContext) -> Value | None:
    if site.is_read_elsewhere(readers):
        context.report(site.end, Declined("its scores or weights are read elsewhere too, so they have to be in memory"))
        return None
    if context.target.is_gpu and (rotation := rotation_of(site, readers)):
        answer = _offered(Subgraph(site, in_place=True, sees_through_casts=True, rotation=rotation), context)
        if not isinstance(answer, Declined):
            return answer
    answer = _offered(Subgraph(site, in_place=True, sees_through_casts=context.target.is_gpu), context)
    if isinstance(answer, Declined) and NOT_IN_PLACE in answer.reason:
        answer = _offered(Subgraph(site, in_place=False, sees_through_casts=False), context)
    return None if isinstance(answer, Declined) else answer


def _offered(subgraph: Subgraph, context: PassContext) -> Value | Declined:
    for rule in _RULES[context.target.kind]:
        answer = context.claim(rule, subgraph.result, subgraph.operands)
        if not isinstance(answer, Declined):  # it gets a name of its own, because any of the rules may win
            return ops.kernel_of(subgraph.result, subgraph.operands, "attention")
        if _ABSENT not in answer.reason:
            break
    return answer
