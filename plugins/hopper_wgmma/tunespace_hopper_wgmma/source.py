"""The CUDA source of a config's launches: the files in `cuda/`, with the templates among them filled in."""

from collections.abc import Sequence
from functools import cache
from math import prod
from typing import Any

import jinja2

from tunespace.kit import common_divisor, cuda, size_of
from tunespace_hopper_wgmma.packing import PackingJob
from tunespace_hopper_wgmma.places import Places, linear_text
from tunespace_hopper_wgmma.shape import KernelShape
from tunespace_hopper_wgmma.tensor_maps import TensorMap

_ONE_PIECE = {"slabs": 1, "columns": 8, "chunk": 8, "chunks_ahead": 1, "loops_over_chunks": False}


@cache
def _templates() -> jinja2.Environment:
    loader = jinja2.PackageLoader("tunespace_hopper_wgmma", "cuda")
    options: dict[str, Any] = {"trim_blocks": True, "lstrip_blocks": True, "keep_trailing_newline": True}
    templates = jinja2.Environment(loader=loader, undefined=jinja2.StrictUndefined, **options)
    templates.filters["sure_factor"] = common_divisor
    templates.globals["verbatim"] = lambda name: loader.get_source(templates, name)[0]
    return templates


def gemm_source(config: KernelShape, maps: dict[str, TensorMap]) -> str:
    """The source of `hopper_gemm`."""
    if config.splits_across_card:
        consumer = ["partial_sums", "partial_consumer"]
    else:
        staged = ["staging", "staged_output" if config.is_staged else "rowwise_output"]
        output = staged if config.staging_buffers else ["direct_output"]
        consumer = [*output, "epilogue", "split_consumer" if config.splits_in_cluster else "consumer"]
    return _launch("hopper_gemm", config, maps, config, ["tiles", "ring", "producer", "mainloop", *consumer, "kernel"])


def totals_source(config: KernelShape) -> str:
    """The source of `hopper_totals`, which finishes a sum that is split across the card."""
    return _launch("hopper_totals", config, {}, _ONE_PIECE, ["partial_sums", "direct_output", "epilogue", "totals"])


def _launch(name: str, config: KernelShape, maps: dict[str, TensorMap], piece: object, parts: list[str]) -> str:
    """`piece` says how much of the output one warp writes, and how."""
    template, form = _templates().get_template("gemm.cu.j2"), config.form
    return template.render(
        {"config": config, "form": form, "wgmma": form.wgmma, "epilogue": config.epilogue, "maps": maps},
        name=name,
        parts=parts,
        piece=piece,
        places=Places(config),
        phases=prod(phase.extent for phase in {start.phase for start in form.product.starts.values()}),
        cuda=cuda,
        out_type=cuda.storage_type(form.product.gemm.c.dtype),
    )


def packing_source(jobs: Sequence[PackingJob]) -> str:
    """The source of `hopper_pack`."""
    return _templates().get_template("packing.cu.j2").render(jobs=list(map(_described, jobs)))


def _described(job: PackingJob) -> dict[str, object]:
    original, rows, columns = job.packing.original, job.packing.rows, job.packing.columns
    indices = [original.layout, *(guard.index for guard in original.guards)]
    return {
        "plan": job,
        "element_bytes": original.element_bytes,
        "rows": size_of(rows),
        "columns": size_of(columns),
        "extents": [guard.extent for guard in original.guards],
        "of_row": [f"{linear_text(index, rows, 'i')} + ({index.offset})" for index in indices],
        "of_column": [linear_text(index, columns, "i") for index in indices],
    }
