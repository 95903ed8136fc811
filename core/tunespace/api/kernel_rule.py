"""Rules for what schedule primitives cannot express: they write the whole kernel, from knob settings."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, ClassVar, Generic, TypeVar

import tvm
from tvm import tirx

from tunespace.api.component import Declined
from tunespace.api.preparation import Preparation
from tunespace.api.rules import BaseRule, Context
from tunespace.api.sources import ExternalSource

Knobs = Mapping[str, int | str | bool]
"""One value for each knob."""

Match = TypeVar("Match")


@dataclass(frozen=True)
class BuildCost:
    """What compiling one candidate may take, where that is much more than usual."""

    seconds: float
    memory: int
    """Bytes of memory for one compiler. No more candidates compile at once than the free memory holds."""
    at_once: int | None = None
    """A further limit on how many candidates compile at once."""


@dataclass(frozen=True)
class KnobSpace:
    """The settings that a kernel rule offers for one function."""

    values: Mapping[str, Sequence[int | str | bool]]
    constraint: Callable[[Knobs], bool | Declined] = lambda _: True
    """Returns True for a setting that can work, or else the reason why it cannot."""
    prior: Callable[[Knobs], float] = lambda _: 1.0
    """The expected time, in any positive unit. The search starts from the smallest, and learns its error."""
    build_cost: BuildCost | None = None
    """A family that states a cost gets fewer trials, and leaves half of the builders to quicker families."""
    stop_at_first_valid: bool = False
    """If true, the family proposes nothing more once one of its candidates has passed its check."""

    def settings(self) -> Iterator[Knobs]:
        """Every combination of values, allowed or not."""
        return (dict(zip(self.values, values, strict=True)) for values in product(*self.values.values()))


@dataclass(frozen=True)
class Lowered:
    """A kernel, ready for a back end. `main` takes the workload's parameters, in order."""

    mod: tvm.IRModule
    pipeline: str = "s_tir"
    """TVM's lowering pipeline: `s_tir` for scheduled TIR, `tirx` for TIRx."""
    flags: tuple[str, ...] = ()
    """Further flags for the device compiler."""
    sources: tuple[ExternalSource, ...] = ()
    preparations: tuple[Preparation, ...] = ()
    """How to compute each tensor that `main` takes in place of a constant parameter."""
    has_own_barriers: bool = False
    """If true, the `s_tir` pipeline adds no barriers around shared memory. It cannot see that two halves alternate."""

    def named(self, symbol: str) -> "Lowered":
        """The same kernel with `main` exported as `symbol`, so that many kernels can share a library."""
        functions = {name.name_hint: func for name, func in self.mod.functions_items()}
        functions[symbol] = functions.pop("main").with_attr("global_symbol", symbol)
        return replace(self, mod=tvm.IRModule(functions, attrs=self.mod.attrs))


@dataclass(frozen=True)
class KernelRule(BaseRule, Generic[Match]):
    """Recognises a whole function and lowers it for one setting of its knobs. Each kernel rule anchors a family.

    The type argument is whatever `match` learns about the function, as in `KernelRule[GemmProblem]`.
    """

    kind: ClassVar[str] = "kernel rule"
    may_use_matrix_units: ClassVar[bool] = True
    """If false, a search on a tight budget skips the rule once a kernel beats the peak of the GPU's ordinary units."""
    serves_ranges: ClassVar[bool] = False
    """If true, `match` and `lower` are also called for a function whose sizes are known only at run time.

    The kit describes those sizes as `RunTimeSize`s, and the knobs are ones that the rule allows at the largest of them.
    The kernel has to be right at all of them. Declining or raising is harmless: another kernel then serves the range.
    """

    computes_operands: ClassVar[bool] = False
    """If true, fusion leaves the decoding of a weight, or a norm, inside a product's task if the rule matches that."""

    def match(self, func: tirx.PrimFunc, context: Context) -> Match | Declined:
        """Return what `knobs` and `lower` need to know about `func`, or why this rule cannot compute it."""
        raise NotImplementedError

    def knobs(self, match: Match, context: Context) -> KnobSpace:
        """Return the settings that the search may choose from."""
        raise NotImplementedError

    def lower(self, match: Match, knobs: Knobs, context: Context) -> Lowered:
        """Write the kernel for one setting."""
        raise NotImplementedError

    def implied_target(self) -> str | Mapping[str, Any] | None:
        """Let users write this rule's name and options in place of a target, by returning the target that is meant."""
        return None
