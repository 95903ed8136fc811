"""A function from a store or a database, which a stranger may have written."""

import json

import tvm
from tvm import s_tir, tirx
from tvm.ir import Call, StringImm

from tunespace.kit import ir

SPAN_TYPES = ("ir.Span", "ir.SequentialSpan", "ir.SourceName")
"""The nodes of TVM's JSON that say where a script had a piece of IR."""

_NOT_IR = ("ffi.Module", "ffi.Function", "ffi.OpaquePyObject")


def read_ir(text: str) -> object:
    """Read TVM's JSON, unless it holds a compiled module.

    Text that is no IR raises ValueError, TypeError or RuntimeError.
    """
    try:
        types = {node["type"] for node in json.loads(text)["nodes"]}
    except (KeyError, RecursionError):
        raise ValueError("it is not in TVM's format") from None
    if found := types.intersection(_NOT_IR):
        raise ValueError(f"it holds a {found.pop()}")
    return tvm.ir.load_json(text)


def has_code(func: tirx.PrimFunc) -> bool:
    """Whether a function calls out by name or carries source, either of which would reach a compiler as it is."""
    annotations = [key for statement in ir.find_all(func, tirx.For, s_tir.SBlock) for key in statement.annotations]
    calls = [list(call.args) for call in ir.find_all(func, Call)]
    has_pragma = any("pragma" in key for key in annotations)
    return has_pragma or bool(ir.find_all(calls, StringImm) or ir.find_all(func, tirx.AttrStmt))
