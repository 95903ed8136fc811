"""Apply one rewrite to every function of a module."""

from typing import Any, Literal

import tvm
from tvm_ffi import structural_map


def rewritten(mod: tvm.IRModule, changes: Any, order: Literal["pre", "post"] = "post") -> tvm.IRModule:
    """`changes` is a pair of node types and a function that replaces such a node, or a list of those pairs."""
    functions = {name: structural_map(func, changes, order=order) for name, func in mod.functions_items()}
    return tvm.IRModule(functions, mod.attrs, mod.global_infos)
