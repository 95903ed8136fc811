"""Rules for what schedule primitives cannot express: they write the whole kernel, from knob settings."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any, ClassVar

import tvm
from tvm import tirx

from tunespace.api.components import Component, Context, Declined

Knobs = Mapping[str, int | str | bool]
"""One value for each knob."""


@dataclass(frozen=True)
class BuildCost:
    """What compiling one candidate may take, where that is much more than usual."""

    seconds: float
    memory: int
    """In bytes. No more candidates compile at once than the free memory holds."""
    at_once: int | None = None
    """A further limit on how many do."""


@dataclass(frozen=True)
class KnobSpace:
    """The settings that a kernel rule offers for one function."""

    values: Mapping[str, Sequence[int | str | bool]]
    constraint: Callable[[Knobs], bool | Declined] = lambda _: True
    """True for a setting that can work, else why it cannot."""
    prior: Callable[[Knobs], float] = lambda _: 1.0
    """The expected time, in any positive unit. The search starts from the smallest, and learns its error."""
    build_cost: BuildCost | None = None
    """With one, the family gets fewer trials, and leaves half of the builders to quicker ones."""
    stop_at_first_valid: bool = False

    def settings(self) -> Iterator[Knobs]:
        """Every combination of values, allowed or not."""
        return (dict(zip(self.values, x, strict=True)) for x in product(*self.values.values()))


@dataclass(frozen=True)
class ExternalSource:
    """A file for the device's compiler, with C functions that a kernel's TIR calls by `call_extern`.

    Its object code is cached on disk, and linked into the library. Keep sizes out of it, and every shape shares it.
    """

    text: str
    flags: tuple[str, ...] = ()
    includes: tuple[Path, ...] = ()
    library: str = ""
    """The name and version of what `includes` holds."""
    cache: Path | None = None
    """A folder to use in place of the usual one."""


@dataclass(frozen=True)
class Lowered:
    """A kernel, ready for a back end. `main` takes the workload's parameters, in order."""

    mod: tvm.IRModule
    pipeline: str = "s_tir"
    """TVM's lowering pipeline: `s_tir` for scheduled TIR, `tirx` for TIRx."""
    flags: tuple[str, ...] = ()
    """Further flags for the device compiler."""
    sources: tuple[ExternalSource, ...] = ()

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

    def implied_target(self) -> str | Mapping[str, Any] | None:
        """If not None, users may write this rule's name and options as a target, which stands for this one."""
        return None
