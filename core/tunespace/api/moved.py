"""Names that release 0.1 offered in `tunespace.api`, and that now live in `tunespace.kit`.

The kit is built on the contract, so the contract does not import it. A moved name is fetched when it is asked for.
"""

import sys
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

_MODULES = ["cuda", "ir", "nvcc"]
_DEFINITIONS = """
    Axis Contraction CoreTensorization Fragment FusedContraction Instruction MatmulForm Operand TvmMutator TvmPostproc
    TvmRule WarpTensorization bind_threads check_resources choose common_tile cooperative_fetch coordinates
    copy_intrinsic extent_of fill_intrinsic find_contraction find_fused_contraction fit_levels inline_consumers
    inline_producers inlined_blocks instructions_of matmul_intrinsic pad_rows parallelize producer_of spread
    tensorize_annotated thread_options tile_sizes to_matmul top_blocks vector_lanes"""
NAMES = _MODULES + _DEFINITIONS.split()


def look_up(name: str) -> Any:
    if name not in NAMES:
        raise AttributeError(f"module 'tunespace.api' has no attribute '{name}'")
    return getattr(import_module("tunespace.kit"), name)


def _look_up_in(module: str, name: str) -> Any:
    """Answer an import such as `from tunespace.api.ir import loads` from the kit's module of that name."""
    if name == "__all__":
        return [member for member in vars(look_up(module)) if not member.startswith("_")]
    if name.startswith("__"):  # tools probe every loaded module for `__file__` and the like
        raise AttributeError(name)
    return getattr(look_up(module), name)


for _name in _MODULES:
    _module = sys.modules[f"tunespace.api.{_name}"] = ModuleType(f"tunespace.api.{_name}")
    vars(_module)["__getattr__"] = partial(_look_up_in, _name)
