"""Refuse the traces that could bring code along, since a trace may come from a stranger.

A `pragma_import_c` or `pragma_import_llvm` annotation pastes source into the kernel. An index map or a padding value is
an expression, which could call any C function. Scopes, axes and other words end up in generated source.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from tunespace.workloads.stored import SPAN_TYPES

_PRAGMAS = {"pragma_auto_unroll_max_step", "pragma_unroll_explicit", "pragma_unroll", "pragma_vectorize"}
_LOOKUPS = {"GetSBlock"}  # their text only finds a block, and may be any name
_WORD = re.compile(r'"?[A-Za-z0-9_.:-]*"?')
_ARITHMETIC = re.compile(
    r"None|int|bool|float|DataType|ffi\.(String|Array)|tirx\.IndexMap|\w+\.(prim\.)?"
    r"(PrimType|Var|IntImm|FloatImm|Cast|Add|Sub|Mul|Div|Mod|FloorDiv|FloorMod|Min|Max|Select|And|Or|Not|EQ|NE|LT|LE|GT|GE"
    r"|Bitwise(And|Or|Xor|Not)|[LR]Shift)"
)


def require_harmless(instructions: Any) -> None:
    """Refuse a trace that could inject code. The ValueError names the offending instruction."""
    for kind, inputs, attributes, _ in instructions[0]:
        if kind in _LOOKUPS:
            continue
        if kind == "Annotate" and is_code(str(attributes[0])):
            raise ValueError(f"its annotation {attributes[0]!r:.60} could bring in code")
        for text in _texts([inputs, attributes]):
            if text.lstrip().startswith("{"):
                _require_arithmetic(kind, json.loads(text))
            elif not _WORD.fullmatch(text):
                raise ValueError(f"its instruction {kind!s:.40} holds {text!r:.60}, which is no plain name")


def is_code(annotation: str) -> bool:
    return "pragma" in annotation and annotation not in _PRAGMAS


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _texts(item)


def _require_arithmetic(kind: str, graph: Any) -> None:
    """Refuse an expression, in TVM's JSON, that holds more than arithmetic on plainly named variables."""
    for node in graph["nodes"]:
        if node["type"] in SPAN_TYPES:  # where a script had the expression, which no compiler is shown
            continue
        if not _ARITHMETIC.fullmatch(node["type"]):
            raise ValueError(f"its instruction {kind!s:.40} holds a {node['type']:.60}, which could bring in code")
        if not all(map(_WORD.fullmatch, _texts(node.get("data")))):
            raise ValueError(f"its instruction {kind!s:.40} holds a name that is not plain")
