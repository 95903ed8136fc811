"""The kernel rule: which functions it takes, and which knobs it offers for them."""

from collections.abc import Sequence
from dataclasses import dataclass

from tvm import tirx

from tunespace.api import Context, Declined, KernelRule, Knobs, KnobSpace, Lowered, Target, require_positive
from tunespace.kit import cuda, find_gemm
from tunespace_hopper_wgmma.config import HopperConfig
from tunespace_hopper_wgmma.epilogue import translate
from tunespace_hopper_wgmma.forms import find_forms
from tunespace_hopper_wgmma.host import host_function
from tunespace_hopper_wgmma.instruction import wgmma_for
from tunespace_hopper_wgmma.shape import CLUSTERS, Forms, ceil_div

_POSSIBLE: dict[str, Sequence[int | str]] = {
    "tile_m": (64, 128, 192, 256),
    "tile_n": (8, 24, *range(16, 257, 16)),
    "stages": range(2, 33),
    "split_k": range(1, 9),
    "clusters": tuple(CLUSTERS),
    "consumers": ("cooperative", "pingpong"),
}
_SKINNY = 256  # rows; up to here, they can all be wgmma's N
_USUAL_TILE = 128  # rows and columns, for judging whether there are tiles enough for the card


@dataclass(frozen=True)
class HopperGemm(KernelRule[Forms]):
    """Matmuls and NHWC convolutions with any elementwise epilogue, by TMA and wgmma."""

    name: str = "hopper-gemm"
    tile_m: tuple[int, ...] = (64, 128, 192, 256)
    tile_n: tuple[int, ...] = (8, 16, 32, 48, 64, 96, 112, 128, 144, 160, 176, 192, 208, 224, 256)
    stages: tuple[int, ...] = (3, 4, 5, 6, 7, 8, 10, 12)
    """Steps of K in shared memory at once."""
    clusters: tuple[str, ...] = tuple(CLUSTERS)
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

    def match(self, func: tirx.PrimFunc, context: Context) -> Forms | Declined:
        if isinstance(gemm := find_gemm(func, padding=True), Declined):
            return gemm
        gemm = gemm.swapped() if gemm.b.is_padded else gemm  # only A is read through a window
        if isinstance(wgmma := wgmma_for(gemm.a.dtype, gemm.b.dtype, gemm.sum_type, context.numerics), Declined):
            return wgmma
        if isinstance(forms := find_forms(gemm, wgmma), Declined):
            return forms
        if self.swap and "matrix" in forms and forms["matrix"].extents[1] <= _SKINNY:
            forms["swapped"] = forms["matrix"].swapped
        try:
            return {name: (form, translate(form)) for name, form in forms.items()}
        except cuda.Unsupported as error:
            return Declined(f"its epilogue uses {error}, which has no translation to CUDA here")

    def knobs(self, match: Forms, context: Context) -> KnobSpace:
        batch, m, n, _ = next(iter(match.values()))[0].extents
        few_tiles = batch * ceil_div(m, _USUAL_TILE) * ceil_div(n, _USUAL_TILE) < context.target.cores
        rasters = (max(self.raster),) if few_tiles else self.raster
        return HopperConfig.space(
            match,
            context.target,
            lambda config: self._is_worth_trying(config, rasters),
            operands=tuple(match),
            tile_m=self.tile_m,
            tile_n=self.tile_n,
            consumers=self.consumers,
            cluster=self.clusters,
            split_k=self.split_k if few_tiles else (min(self.split_k),),
            stages=self.stages,
            raster=rasters,
        )

    def _is_worth_trying(self, config: HopperConfig, rasters: tuple[int, ...]) -> bool | Declined:
        """Turn away a setting that would work, but that repeats another on offer or is sure to lose to it."""
        _, m, n, _ = config.form.extents
        widths = [width for width in self.tile_n if config.form.b.is_row_major or width % 64 == 0]
        has_lower = any(m <= height < config.tile_m for height in self.tile_m)
        if has_lower or any(n <= width < config.tile_n for width in widths):
            return Declined("a smaller tile already covers the matrix")
        if config.tiles[0] < config.cluster_m or config.tiles[1] < config.cluster_n:
            return Declined("a block of the cluster would have no tile")
        if config.pingpong and config.waves == 1 and "cooperative" in self.consumers:
            return Declined("the second consumer would have no tile")
        heights = [raster for raster in rasters if raster < config.raster]
        if heights and (config.waves == 1 or config.units[1] == 1 or config.units[0] <= max(heights)):
            return Declined("a lower band visits the same tiles at the same time")
        loads = config.waves * config.form.k_steps
        if config.split_k == 1 and any(loads <= stage < config.stages for stage in self.stages):
            return Declined("fewer stages already hold all that a block loads")
        return True

    def lower(self, match: Forms, knobs: Knobs, context: Context) -> Lowered:
        return Lowered(host_function(HopperConfig.of(match, context.target, knobs)), pipeline="tirx")
