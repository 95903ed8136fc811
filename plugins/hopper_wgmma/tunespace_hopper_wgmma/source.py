"""The CUDA source of a tiling: the files in `cuda/`, with the templates among them filled in."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import jinja2

from tunespace.api import Axis, cuda, ir
from tunespace_hopper_wgmma.convolution import patch_counts
from tunespace_hopper_wgmma.problem import Problem
from tunespace_hopper_wgmma.tensor_maps import TensorMap
from tunespace_hopper_wgmma.tiling import Tiling


@cache
def _templates() -> jinja2.Environment:
    loader = jinja2.PackageLoader("tunespace_hopper_wgmma", "cuda")
    options: dict[str, Any] = {"trim_blocks": True, "lstrip_blocks": True, "keep_trailing_newline": True}
    templates = jinja2.Environment(loader=loader, undefined=jinja2.StrictUndefined, **options)
    templates.globals["verbatim"] = lambda name: loader.get_source(templates, name)[0]
    return templates


def gemm_source(tiling: Tiling, maps: dict[str, TensorMap]) -> str:
    problem, window = tiling.problem, tiling.problem.window
    return (
        _templates()
        .get_template("gemm.cu.j2")
        .render(
            tiling=tiling,
            problem=problem,
            wgmma=problem.wgmma,
            epilogue=tiling.epilogue,
            maps=maps,
            helpers=cuda.HELPERS,
            out_type=cuda.storage_type(problem.out.dtype),
            out_batch_offset=_terms(
                problem.batch_axes, dict(zip(problem.batch_axes, problem.out.outer_strides, strict=True)), "batch"
            ),
            patches=patch_counts(window, tiling.patch) if window else (),
        )
    )


def gather_source(problem: Problem) -> str:
    assert problem.gathered is not None
    image, (_, rows, _, depth) = problem.gathered, problem.extents
    dimensions: list[dict[str, object]] = []
    for index, extent in zip(image.indices, ir.shape_of(image.buffer), strict=True):
        linear = problem.fused.coefficients(index)
        assert linear is not None
        factors, offset = linear
        by_row, by_column = (_terms(x, factors) for x in (problem.m_axes, problem.fused.contraction.k))
        reach = [factor * (axis.extent - 1) for axis, factor in factors.items()]
        can_leave = offset + sum(min(x, 0) for x in reach) < 0 or offset + sum(max(x, 0) for x in reach) >= extent
        place = {"row": f"{by_row} + ({offset})", "column": by_column}
        dimensions.append({"number": len(dimensions), "extent": extent, "can_leave": can_leave, **place})
    return (
        _templates()
        .get_template("gather.cu.j2")
        .render(
            rows=rows,
            depth=depth,
            stride=problem.a.row_stride,
            size=ir.bytes_of(image.dtype),
            dimensions=dimensions,
        )
    )


def _terms(axes: Sequence[Axis], factors: Mapping[Axis, int], index: str = "i") -> str:
    """C++ for the sum of `axes` times their factors, from the one index that runs over them all."""
    terms, inside = [], 1
    for axis in reversed(axes):
        if factors[axis]:
            terms.append(f"int(unsigned({index}) / {inside} % {axis.extent}) * ({factors[axis]})")
        inside *= axis.extent
    return " + ".join(terms) or "0"
