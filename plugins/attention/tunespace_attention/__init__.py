"""Attention as one kernel: a graph pass that finds it in a model, a workload spec, and kernels for GPUs and CPUs.

`graph` finds attention among a model's values, and `reading` in a TIR function, which it turns into a `problem`.
`gpu` and `cpu` write the kernels.
"""

from tunespace.api import GraphPass, Operator, Rule, hookimpl
from tunespace_attention.cpu import CpuAttention
from tunespace_attention.gpu import MmaAttention, WgmmaAttention
from tunespace_attention.graph import ClaimAttention
from tunespace_attention.spec import AttentionOperator

TUNESPACE_API = 1


@hookimpl
def tunespace_operators() -> list[Operator]:
    return [AttentionOperator()]


@hookimpl
def tunespace_rules() -> list[Rule]:
    return [WgmmaAttention(), MmaAttention(), CpuAttention()]


@hookimpl
def tunespace_graph_passes() -> list[GraphPass]:
    return [ClaimAttention()]
