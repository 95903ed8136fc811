"""Names that release 0.1 offered in `tunespace.api`, and that now live in `tunespace.kit`.

The kit is built on the contract, so the contract does not import it. A moved name is fetched when it is asked for.
"""

import sys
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


class _MovedModule(ModuleType):
    """Answers an import such as `from tunespace.api.ir import loads` from the kit's module of that name."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name != "__all__":  # tools probe every loaded module for `__file__` and the like
            raise AttributeError(name)
        members = vars(look_up(self.__name__.rpartition(".")[2]))
        if name == "__all__":
            return [member for member in members if not member.startswith("_")]
        return members[name] if name in members else object.__getattribute__(self, name)


sys.modules.update({f"tunespace.api.{name}": _MovedModule(f"tunespace.api.{name}") for name in _MODULES})
