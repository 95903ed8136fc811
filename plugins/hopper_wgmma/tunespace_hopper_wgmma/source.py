"""The CUDA source of a config: the files in `cuda/`, with the templates among them filled in."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import jinja2

from tunespace.kit import Axes, cuda, ir, place_values
from tunespace_hopper_wgmma.config import HopperConfig
from tunespace_hopper_wgmma.forms import Form
from tunespace_hopper_wgmma.patches import patch_counts
from tunespace_hopper_wgmma.tensor_maps import TensorMap


@cache
def _templates() -> jinja2.Environment:
    loader = jinja2.PackageLoader("tunespace_hopper_wgmma", "cuda")
    options: dict[str, Any] = {"trim_blocks": True, "lstrip_blocks": True, "keep_trailing_newline": True}
    templates = jinja2.Environment(loader=loader, undefined=jinja2.StrictUndefined, **options)
    templates.globals["verbatim"] = lambda name: loader.get_source(templates, name)[0]
    return templates


def gemm_source(config: HopperConfig, maps: dict[str, TensorMap]) -> str:
    template, form = _templates().get_template("gemm.cu.j2"), config.form
    return template.render(
        {"config": config, "form": form, "wgmma": form.wgmma, "epilogue": config.epilogue, "maps": maps},
        helpers=cuda.HELPERS,
        out_type=cuda.storage_type(form.out.dtype),
        out_batch_offset=_terms(form.batch_axes, form.out.outer_strides, "batch"),
        patches=patch_counts(form.window, config.patch) if form.window else (),
    )


def gather_source(form: Form) -> str:
    assert form.gathered is not None
    image, (_, rows, _, depth) = form.gathered, form.extents
    dimensions: list[dict[str, object]] = []
    for index, extent in zip(image.linear_indices, ir.shape_of(image.buffer), strict=True):
        by_row, by_column = (_terms(axes, [index[axis] for axis in axes]) for axes in (form.m_axes, form.gemm.k))
        can_leave = index.bounds[0] < 0 or index.bounds[1] >= extent
        place = {"row": f"{by_row} + ({index.offset})", "column": by_column}
        dimensions.append({"number": len(dimensions), "extent": extent, "can_leave": can_leave, **place})
    template, size = _templates().get_template("gather.cu.j2"), ir.bytes_of(image.dtype)
    return template.render(rows=rows, depth=depth, stride=form.a.row_stride, size=size, dimensions=dimensions)


def _terms(axes: Axes, factors: Sequence[int], index: str = "i") -> str:
    """C++ for the sum of `axes` times their factors, from the one index that runs over them all."""
    parts = zip(axes, place_values([axis.extent for axis in axes]), factors, strict=True)
    terms = [f"int(unsigned({index}) / {step} % {axis.extent}) * ({factor})" for axis, step, factor in parts if factor]
    return " + ".join(reversed(terms)) or "0"
