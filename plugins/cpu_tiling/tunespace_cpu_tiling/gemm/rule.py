"""The kernel rule."""

from dataclasses import dataclass

import tvm
from tvm import tirx
from tvm.ir import Var

from tunespace.api import Context, Declined, KernelRule, Knobs, KnobSpace, Lowered, Target, require_positive
from tunespace_cpu_tiling.gemm.blocking import Blocking
from tunespace_cpu_tiling.gemm.kernel import gemm_function
from tunespace_cpu_tiling.gemm.problem import Problem, find_problem

Match = tuple[Problem, list[Var]]


@dataclass(frozen=True)
class PackedGemm(KernelRule):
    """Compute a float product or channels-last convolution, with its epilogue, in register tiles over packed blocks."""

    name: str = "cpu-gemm"
    rows: tuple[int, ...] = (1, 2, 3, 4, 5, 6, 7, 8, 12, 14)
    """Rows of the register tile."""
    vectors: tuple[int, ...] = (1, 2, 3, 4, 8)
    """Its width, in vector registers."""
    panels: tuple[int, ...] = (1, 2, 4, 8, 16)
    """Tiles across a packed block."""
    depths: tuple[int, ...] = (128, 256, 512, 1024)
    """Steps of K in a block. The nearest that divide K are tried, and the whole of K."""

    promise = 40
    family_suffix = "gemm"

    def __post_init__(self) -> None:
        require_positive(self, "rows", "vectors", "panels", "depths")

    def serves(self, target: Target) -> bool | Declined:
        return target.is_cpu or Declined("needs a CPU")

    def match(self, func: tirx.PrimFunc, context: Context) -> Match | Declined:
        return problem if isinstance(problem := find_problem(func), Declined) else (problem, list(func.params))

    def knobs(self, match: Match, context: Context) -> KnobSpace:
        problem, cores = match[0], context.target.cores
        k, run = problem.extents[3], problem.run
        fitting = [x for x in range(1, min(k, 2 * max(self.depths)) + 1) if k % x == 0 and not (run % x and x % run)]
        depths = {k, *(min(fitting, key=lambda x: max(x / wanted, wanted / x)) for wanted in self.depths)}
        splits = {x for x in (1, 2, 4, cores // 2, cores, 2 * cores, 4 * cores) if x}

        def blocking(knobs: Knobs) -> Blocking:
            return Blocking(problem, context.target, **knobs)  # type: ignore[arg-type]

        values = {"rows": self.rows, "vectors": self.vectors, "panels": self.panels, "depth": sorted(depths)}
        return KnobSpace(
            {**values, "splits": sorted(splits), "pack": (True, False)},
            constraint=lambda x: blocking(x).allowed(),
            prior=lambda x: blocking(x).cycles(),
        )

    def lower(self, match: Match, knobs: Knobs, context: Context) -> Lowered:
        blocking = Blocking(match[0], context.target, **knobs)  # type: ignore[arg-type]
        return Lowered(tvm.IRModule({"main": gemm_function(blocking, match[1])}))
