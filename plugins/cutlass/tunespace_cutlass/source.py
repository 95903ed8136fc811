"""The CUDA source of a config. It holds no size, so that one compiled object serves every shape."""

import hashlib
from functools import cache
from typing import Any

import jinja2

from tunespace.kit import cuda
from tunespace_cutlass.config import CutlassConfig
from tunespace_cutlass.product import is_by_rows

_ELEMENTS = {**cuda.STORAGE, "float16": "cutlass::half_t", "bfloat16": "cutlass::bfloat16_t"}
_MOST_MASKED_TAPS = 32  # the optimised iterators keep a bit for each row and each column of the filter
_PLACEHOLDER = "KERNEL_NAME"


@cache
def _templates() -> jinja2.Environment:
    options: dict[str, Any] = {"trim_blocks": True, "lstrip_blocks": True, "keep_trailing_newline": True}
    loader = jinja2.PackageLoader("tunespace_cutlass", "cuda")
    return jinja2.Environment(loader=loader, undefined=jinja2.StrictUndefined, **options)


def source_of(config: CutlassConfig) -> tuple[str, str]:
    """Return the name of the config's C function, and its source. The name is a hash of the rest of the source."""
    operation, conv = config.operation, config.operation.conv
    algorithm = "kFixedChannels" if config.has_fixed_channels else "kOptimized"
    if conv is not None and max(conv.r, conv.s) > _MOST_MASKED_TAPS and not config.has_fixed_channels:
        algorithm = "kAnalytic"
    file = "convolution" if conv else "collective_gemm" if config.math.sm == 90 else "gemm"
    template = _templates().get_template(f"{file}.cu.j2")
    dtypes = operation.a.dtype, operation.b.dtype, config.out_type, operation.sum_type
    # B is K x N to CUTLASS, so one whose rows run along K is by columns.
    by_rows = is_by_rows(operation.a), not is_by_rows(operation.b)
    text = template.render(
        {"config": config, "math": config.math, "tile": config.tile, "epilogue": config.epilogue},
        name=_PLACEHOLDER,
        operator=operation.kind,
        algorithm=algorithm,
        elements=[_ELEMENTS[dtype] for dtype in dtypes],
        layouts=["RowMajor" if flag else "ColumnMajor" for flag in by_rows],
        value_type=cuda.value_type(config.out_type),
        helpers=cuda.HELPERS,
    )
    name = f"cutlass_{operation.kind}_{hashlib.sha256(text.encode()).hexdigest()[:16]}"
    return name, text.replace(_PLACEHOLDER, name)
