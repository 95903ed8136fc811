"""The kernel rule. Its options have the names that they had in TVM's own CUTLASS offload."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tvm
from tvm import tirx
from tvm.ir import Var

from tunespace.api import (
    OUTSIDE_LOCK,
    BuildCost,
    Context,
    Declined,
    ExternalSource,
    KernelRule,
    Knobs,
    KnobSpace,
    Lowered,
    Target,
    find_fused_contraction,
    ir,
    nvcc,
    require_positive,
)
from tunespace_cutlass.choice import VECTOR_BYTES, Choice
from tunespace_cutlass.convolution import find_convolution
from tunespace_cutlass.dilation import find_dilated
from tunespace_cutlass.epilogue import Epilogue, fused_epilogue
from tunespace_cutlass.gemm import find_gemm
from tunespace_cutlass.headers import find_headers
from tunespace_cutlass.host import host_function
from tunespace_cutlass.problem import Problem
from tunespace_cutlass.source import source_of
from tunespace_cutlass.templates import Math, Tile, maths_for

_FLAGS = ("-DNDEBUG", "--expt-relaxed-constexpr")
_COSTS = {
    False: (12.0, 1200 << 20),
    True: (60.0, 3500 << 20),
}  # seconds and bytes to compile, by whether it is for sm90
_OLDEST = 75
_STEP_BYTES = 64  # of K, in the shallowest tile


@dataclass(frozen=True)
class Match:
    parameters: list[Var]
    problem: Problem
    epilogue: Epilogue | None
    maths: dict[str, Math]

    def choice(self, knobs: Knobs, target: Target) -> Choice:
        math, _, tile = str(knobs["template"]).partition(":")
        numbers = {name: int(value) for name, value in knobs.items() if name != "template"}
        return Choice(self.problem, self.epilogue, target, self.maths[math], Tile.named(tile), **numbers)


@dataclass(frozen=True)
class Cutlass(KernelRule):
    """Products of matrices, and convolutions with their gradients, from NVIDIA's CUTLASS templates."""

    name: str = "cutlass"
    sm: int | None = None
    """The generation of the templates, such as 80. By default the target's."""
    use_3xtf32: bool = False
    """Also multiply float32 as three tf32 products. It turns on the space's `tf32x3`."""
    split_k_slices: tuple[int, ...] = (1, 2, 4, 8, 16, 32, 64)
    """Into how many slices a sum may be cut, where there are too few tiles for the card."""
    profile_all_alignments: bool = False
    """Try every valid alignment of the inputs and of the epilogue, and not only the largest."""
    find_first_valid: bool = False
    """Stop at the first kernel that builds and gives the right values."""
    use_fast_math: bool = False
    """It turns on the space's `fast_math`."""
    use_multiprocessing: bool = field(default=True, metadata=OUTSIDE_LOCK)
    """Compile several kernels at once."""
    threads: int = field(default=-1, metadata=OUTSIDE_LOCK)
    """The most that are compiled at once. With -1, as many as the builders and the free memory allow."""
    tmp_dir: str | None = field(default=None, metadata=OUTSIDE_LOCK)
    """The folder of compiled kernels, in place of the usual cache."""

    promise = 35

    def __post_init__(self) -> None:
        require_positive(self, "split_k_slices")
        if self.sm is not None and self.sm < _OLDEST:
            raise ValueError(f"sm must be {_OLDEST} or more, not {self.sm}")
        if self.threads < 1 and self.threads != -1:
            raise ValueError(f"threads must be positive, or -1, not {self.threads}")

    def needed_numerics(self) -> tuple[str, ...]:
        return ("tf32x3",) * self.use_3xtf32 + ("fast_math",) * self.use_fast_math

    def implied_target(self) -> str | Mapping[str, Any]:
        return "cuda" if self.sm is None else {"kind": "cuda", "arch": f"sm_{self.sm}{'a' * (self.sm == 90)}"}

    def serves(self, target: Target) -> bool | Declined:
        if target.sm < _OLDEST:
            return Declined(f"needs an NVIDIA GPU of sm_{_OLDEST} or later")
        return (self.sm or 0) <= target.sm or Declined(
            f"its option sm is {self.sm}; lower it to the target's {target.sm}"
        )

    def match(self, func: tirx.PrimFunc, context: Context) -> Match | Declined:
        for tool in (find_headers(), nvcc.describe(context.target.sm)):
            if isinstance(tool, Declined):
                return tool
        dilated = find_dilated(func)
        if isinstance(fused := find_fused_contraction(func if dilated is None else dilated.func), Declined):
            return fused
        a, b, total = fused.contraction.a.dtype, fused.contraction.b.dtype, ir.dtype_of(fused.total)
        if a != b:
            return Declined(f"its operands are {a} and {b}; cast them to one type")
        sm = self.sm or context.target.sm
        has_wgmma = context.target.attributes["arch"] == "sm_90a" and sm >= 90
        if isinstance(maths := maths_for(a, 90 if has_wgmma else min(sm, 89), context.numerics), Declined):
            return maths
        if total not in ((a, "float32") if ir.is_float(a) else ("int32",)):
            return Declined(f"it sums {a} in {total}; sum in {'float32' if ir.is_float(a) else 'int32'}")
        problem = find_gemm(fused) if dilated is None else None
        if not isinstance(problem, Problem):
            convolution = find_convolution(fused, dilated)
            is_image = dilated is not None or fused.padded or len(fused.contraction.k) > 1
            problem = convolution if convolution or is_image or problem is None else problem
        if isinstance(problem, Declined):
            return problem
        if problem.is_integer and problem.operator in ("dgrad", "wgrad"):
            return Declined("CUTLASS has no 8-bit gradients; use float16")
        if dilated is not None and any(x.source.same_as(dilated.spread) for x in ir.loads(fused.epilogue)):
            return Declined("its epilogue reads the image with zeros between its pixels")
        return Match(list(func.params), problem, fused_epilogue(problem), maths)

    def knobs(self, match: Match, context: Context) -> KnobSpace:
        problem, target, (batch, m, n, _) = match.problem, context.target, match.problem.extents
        tiles = batch * -(-m // 128) * -(-n // 128)
        halvings = range(4) if self.profile_all_alignments else (0,)
        values: dict[str, Any] = {
            "template": [f"{name}:{tile}" for name, math in match.maths.items() for tile in math.tiles],
            "split_k": [
                x for x in self.split_k_slices if x == min(self.split_k_slices) or x * tiles <= 2 * target.cores
            ],
            "channels": _channel_counts(problem),
            "folded": (0, 1) if _is_worth_folding(problem) else (0,),
            "narrow_inputs": halvings,
            "narrow_output": halvings,
            "swizzle": (1, 8) if "sm90" in match.maths and tiles > 2 * target.cores else (1,),
        }

        def constraint(knobs: Knobs) -> bool | Declined:
            choice = match.choice(knobs, target)
            if choice.swizzle > 1 and choice.math.sm != 90:
                return Declined("only sm90 kernels take their swizzle as an argument")
            if choice.folded and choice.channels != values["channels"][-1]:
                return Declined("only whole vectors of channels are folded")
            return choice.allowed()

        at_once = 1 if not self.use_multiprocessing else None if self.threads == -1 else self.threads
        cost = BuildCost(*_COSTS["sm90" in match.maths and problem.window is None], at_once)
        return KnobSpace(values, constraint, lambda x: match.choice(x, target).cycles(), cost, self.find_first_valid)

    def lower(self, match: Match, knobs: Knobs, context: Context) -> Lowered:
        choice = match.choice(knobs, context.target)
        if isinstance(headers := find_headers(), Declined):
            raise FileNotFoundError(headers.reason)
        name, text = source_of(choice)
        cache = None if self.tmp_dir is None else Path(self.tmp_dir).expanduser()
        source = ExternalSource(text, _FLAGS, includes=(headers[0],), library=headers[1], cache=cache)
        return Lowered(tvm.IRModule({"main": host_function(choice, match.parameters, name)}), sources=(source,))


def _is_worth_folding(problem: Problem) -> bool:
    if problem.operator != "fprop" or (window := problem.window) is None:
        return False
    is_thin = problem.a.shape[-1] * ir.bytes_of(problem.a.dtype) < _STEP_BYTES
    return is_thin and window.sizes[6] > 1 and window.dilation[1] == 1


def _channel_counts(problem: Problem) -> tuple[int, ...]:
    """An image with odd channels can be read as it is, or from a copy that is padded to whole vectors."""
    channels, size = problem.a.shape[-1], ir.bytes_of(problem.a.dtype)
    if problem.operator != "fprop" or channels * size % VECTOR_BYTES == 0:
        return (0,)
    granule = VECTOR_BYTES // size // (2 if channels * size <= VECTOR_BYTES // 2 else 1)
    return (0,) if channels % granule == 0 else (0, -(-channels // granule) * granule)
