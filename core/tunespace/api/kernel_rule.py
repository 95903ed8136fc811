"""Rules for what schedule primitives cannot express: they write the whole kernel, from knob settings."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, ClassVar

import tvm
from tvm import tirx

from tunespace.api.components import Component, Context, Declined

Knobs = Mapping[str, int | str | bool]
"""One value for each knob."""


@dataclass(frozen=True)
class KnobSpace:
    """The settings that a kernel rule offers for one function."""

    values: Mapping[str, Sequence[int | str | bool]]
    constraint: Callable[[Knobs], bool | Declined] = lambda _: True
    """True for a setting that can work, else why it cannot."""
    prior: Callable[[Knobs], float] = lambda _: 1.0
    """The expected time, in any positive unit. The search starts from the smallest, and learns its error."""

    def settings(self) -> Iterator[Knobs]:
        """Every combination of values, allowed or not."""
        return (dict(zip(self.values, x, strict=True)) for x in product(*self.values.values()))


@dataclass(frozen=True)
class Lowered:
    """A kernel, ready for a back end. `main` takes the workload's parameters, in order."""

    mod: tvm.IRModule
    pipeline: str = "s_tir"
    """TVM's lowering pipeline: `s_tir` for scheduled TIR, `tirx` for TIRx."""
    flags: tuple[str, ...] = ()
    """Further flags for the device compiler."""

    def named(self, symbol: str) -> "Lowered":
        """With `main` exported as `symbol`, so that many kernels can share a library."""
        functions = {x.name_hint: func for x, func in self.mod.functions_items()}
        functions[symbol] = functions.pop("main").with_attr("global_symbol", symbol)
        return replace(self, mod=tvm.IRModule(functions, attrs=self.mod.attrs))


@dataclass(frozen=True)
class KernelRule(Component):
    """Recognises a whole function and lowers it for one choice of knobs. Each anchors a family."""

    kind: ClassVar[str] = "kernel rule"
    family_suffix: ClassVar[str] = ""
    """The family is `plugin`, or `plugin/suffix`."""

    def match(self, func: tirx.PrimFunc, context: Context) -> Any | Declined:
        """Whatever `knobs` and `lower` need to know about `func`, or why this rule cannot compute it."""
        raise NotImplementedError

    def knobs(self, match: Any, context: Context) -> KnobSpace:
        raise NotImplementedError

    def lower(self, match: Any, knobs: Knobs, context: Context) -> Lowered:
        raise NotImplementedError
