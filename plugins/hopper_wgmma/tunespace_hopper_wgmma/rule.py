"""The kernel rule: which functions it takes, and which knobs it offers for them."""

from collections.abc import Sequence
from dataclasses import dataclass

from tvm import tirx
from tvm.ir import Var

from tunespace.api import (
    Context,
    Declined,
    KernelRule,
    Knobs,
    KnobSpace,
    Lowered,
    Target,
    cuda,
    find_fused_contraction,
    require_positive,
)
from tunespace_hopper_wgmma.epilogue import Epilogue, translate
from tunespace_hopper_wgmma.host import host_function
from tunespace_hopper_wgmma.instruction import wgmma_for
from tunespace_hopper_wgmma.prior import estimate
from tunespace_hopper_wgmma.problem import Problem, find_problems
from tunespace_hopper_wgmma.tiling import Tiling, ceil_div

_CLUSTERS = {"1x1": (1, 1), "2x1": (2, 1), "1x2": (1, 2), "2x2": (2, 2), "4x1": (4, 1), "1x4": (1, 4)}
_POSSIBLE: dict[str, Sequence[int | str]] = {
    "tile_m": (64, 128, 192, 256),
    "tile_n": (8, 24, *range(16, 257, 16)),
    "stages": range(2, 33),
    "split_k": range(1, 9),
    "clusters": tuple(_CLUSTERS),
    "consumers": ("cooperative", "pingpong"),
}
_SKINNY = 256  # rows; up to here, they can all be wgmma's N


@dataclass(frozen=True)
class Match:
    parameters: list[Var]
    forms: dict[str, tuple[Problem, Epilogue]]
    """By how the operands are read: `matrix`, `swapped`, `window` or `gathered`."""

    def tiling(self, knobs: Knobs, target: Target) -> Tiling:
        tile_m, tile_n, stages = (int(knobs[x]) for x in ("tile_m", "tile_n", "stages"))
        cluster_m, cluster_n = _CLUSTERS[str(knobs["cluster"])]
        problem, epilogue = self.forms[str(knobs["operands"])]
        pingpong = knobs["consumers"] == "pingpong"
        raster, split_k = int(knobs["raster"]), int(knobs["split_k"])
        return Tiling(
            problem, epilogue, target, tile_m, tile_n, stages, cluster_m, cluster_n, raster, pingpong, split_k
        )


@dataclass(frozen=True)
class HopperGemm(KernelRule):
    """Matmuls and NHWC convolutions with any elementwise epilogue, by TMA and wgmma."""

    name: str = "hopper-gemm"
    tile_m: tuple[int, ...] = (64, 128, 192, 256)
    tile_n: tuple[int, ...] = (8, 16, 32, 48, 64, 96, 112, 128, 144, 160, 176, 192, 208, 224, 256)
    stages: tuple[int, ...] = (3, 4, 5, 6, 7, 8, 10, 12)
    """Steps of K in shared memory at once."""
    clusters: tuple[str, ...] = tuple(_CLUSTERS)
    """Blocks along M and N that share their loads."""
    raster: tuple[int, ...] = (4, 8, 16)
    """The height, in clusters, of the bands in which tiles are visited."""
    consumers: tuple[str, ...] = ("cooperative", "pingpong")
    """Whether the consumer warpgroups share each tile, or take tiles in turn."""
    split_k: tuple[int, ...] = (1, 2, 4, 8)
    """Blocks that share one tile's sum, where there are too few tiles for the card."""
    swap: bool = True
    """Also try the transposed product, where M is skinny."""

    promise = 50

    def __post_init__(self) -> None:
        require_positive(self, "raster")
        for option, values in _POSSIBLE.items():
            if not getattr(self, option) or not set(getattr(self, option)) <= set(values):
                raise ValueError(f"{option} must hold some of {list(values)}")

    def serves(self, target: Target) -> bool | Declined:
        if target.kind != "cuda":
            return Declined("needs an NVIDIA Hopper GPU")
        arch = target.attributes["arch"]
        return arch == "sm_90a" or Declined(f"needs arch sm_90a, which has wgmma; the target is {arch}")

    def match(self, func: tirx.PrimFunc, context: Context) -> Match | Declined:
        fused = find_fused_contraction(func)
        if isinstance(fused, Declined):
            return fused
        con = fused.contraction
        wgmma = wgmma_for(con.a.dtype, con.b.dtype, str(fused.total.ty.dtype), context.numerics)
        if isinstance(wgmma, Declined):
            return wgmma
        problems = find_problems(fused, wgmma)
        if isinstance(problems, Declined):
            return problems
        if self.swap and "matrix" in problems and problems["matrix"].extents[1] <= _SKINNY:
            problems["swapped"] = problems["matrix"].swapped
        try:
            return Match(list(func.params), {name: (x, translate(x)) for name, x in problems.items()})
        except cuda.Unsupported as error:
            return Declined(f"its epilogue uses {error}, which has no translation to CUDA here")

    def knobs(self, match: Match, context: Context) -> KnobSpace:
        target = context.target
        batch, m, n, _ = next(iter(match.forms.values()))[0].extents
        few_tiles = batch * ceil_div(m, 128) * ceil_div(n, 128) < target.cores
        rasters = (max(self.raster),) if few_tiles else self.raster
        values: dict[str, tuple[int | str, ...]] = {
            "operands": tuple(match.forms),
            "tile_m": self.tile_m,
            "tile_n": self.tile_n,
            "consumers": self.consumers,
            "cluster": self.clusters,
            "split_k": self.split_k if few_tiles else (min(self.split_k),),
            "stages": self.stages,
            "raster": rasters,
        }

        def constraint(knobs: Knobs) -> bool | Declined:
            tiling = match.tiling(knobs, target)
            declined = tiling.refusal()
            declined = self._pointless(tiling, rasters) if declined is None else declined
            return True if declined is None else declined

        return KnobSpace(values, constraint, lambda x: estimate(match.tiling(x, target)))

    def _pointless(self, tiling: Tiling, rasters: tuple[int, ...]) -> Declined | None:
        """Settings that would work, but repeat another or are sure to lose to it."""
        _, m, n, _ = tiling.problem.extents
        widths = [x for x in self.tile_n if tiling.problem.b.is_row_major or x % 64 == 0]
        if any(m <= x < tiling.tile_m for x in self.tile_m) or any(n <= x < tiling.tile_n for x in widths):
            return Declined("a smaller tile already covers the matrix")
        if tiling.tiles[0] < tiling.cluster_m or tiling.tiles[1] < tiling.cluster_n:
            return Declined("a block of the cluster would have no tile")
        if tiling.pingpong and tiling.waves == 1 and "cooperative" in self.consumers:
            return Declined("the second consumer would have no tile")
        heights = [x for x in rasters if x < tiling.raster]
        if heights and (tiling.waves == 1 or tiling.units[1] == 1 or tiling.units[0] <= max(heights)):
            return Declined("a lower band visits the same tiles at the same time")
        loads = tiling.waves * tiling.problem.k_steps
        if tiling.split_k == 1 and any(loads <= x < tiling.stages for x in self.stages):
            return Declined("fewer stages already hold all that a block loads")
        return None

    def lower(self, match: Match, knobs: Knobs, context: Context) -> Lowered:
        return Lowered(host_function(match.tiling(knobs, context.target), match.parameters), pipeline="tirx")
