"""The kernel rule: its options, where it serves, and the knobs that it offers."""

from dataclasses import dataclass
from math import ceil

import tvm
from tvm import tirx

from tunespace.api import Context, Declined, KernelRule, Knobs, KnobSpace, Lowered, Target, require_positive
from tunespace_x86_amx.config import IN_PLACE, PRIVATE, SHARED, AmxConfig
from tunespace_x86_amx.kernel import amx_function
from tunespace_x86_amx.permission import linux_offers_tiles
from tunespace_x86_amx.problem import TileProblem, find_tile_problem


@dataclass(frozen=True)
class AmxGemm(KernelRule[TileProblem]):
    """Compute a product or convolution of bfloat16 or 8-bit integers, with its epilogue, in AMX's tile registers."""

    name: str = "amx-gemm"
    panels: tuple[int, ...] = (1, 2, 4, 8, 16, 32)
    """The most panels of each operand in one task. A panel is 32 rows of A, or 32 columns of B."""
    depths: tuple[int, ...] = (32, 64, 128)
    """The most steps of K in a block, where a step has 64 bytes. The whole of K is tried too."""

    promise = 48

    def __post_init__(self) -> None:
        require_positive(self, "panels", "depths")

    def serves(self, target: Target) -> bool | Declined:
        triple = target.attributes.get("mtriple", "")
        if not (triple.startswith("x86_64") and (target.has_feature("amx-bf16") or target.has_feature("amx-int8"))):
            return Declined("needs an x86-64 CPU with amx-bf16 or amx-int8")
        if "linux" not in triple:
            return Declined("needs Linux, which its kernels ask for the tile registers")
        return linux_offers_tiles() if target.name.split()[0] == "host" else True

    def match(self, func: tirx.PrimFunc, context: Context) -> TileProblem | Declined:
        return find_tile_problem(func, context.target)

    def knobs(self, match: TileProblem, context: Context) -> KnobSpace:
        steps = match.steps
        depths = {steps, *(ceil(steps / ceil(steps / depth)) for depth in self.depths)}
        m_panels, n_panels = (sorted({min(side.panels, x) for x in self.panels}) for side in (match.a, match.b))
        copies = (IN_PLACE, SHARED, PRIVATE)
        return AmxConfig.space(
            match,
            context.target,
            left=("a", "b"),
            held=("a", "b"),
            copy_a=copies,
            copy_b=copies,
            m_panels=m_panels,
            n_panels=n_panels,
            depth=sorted(depths),
            prefetch=(True, False),
        )

    def lower(self, match: TileProblem, knobs: Knobs, context: Context) -> Lowered:
        return Lowered(tvm.IRModule({"main": amx_function(AmxConfig.of(match, context.target, knobs))}))
