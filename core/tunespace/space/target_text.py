"""Targets written out in full: as JSON, or in the `kind -key=value` form that TVM has dropped."""

import json
import re
import shlex
from collections.abc import Mapping
from configparser import ConfigParser
from typing import Any

import tvm

from tunespace import options
from tunespace.errors import TunespaceError, unknown


def from_json(text: str, source: str) -> dict[str, Any]:
    try:
        attributes = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise TunespaceError(f"{source} is not valid JSON: {error}") from None
    if not isinstance(attributes, dict):
        raise TunespaceError(f'{source} must be a JSON object, such as {{"kind": "cuda", "arch": "sm_80"}}')
    return attributes


def from_flags(text: str) -> tuple[str, dict[str, Any]]:
    """Split a target such as `cuda -arch=sm_80` or `llvm -num-cores 4` into its name and its attributes."""
    try:
        name, *words = shlex.split(text)
    except ValueError as error:
        raise TunespaceError(f'cannot read the target "{text}": {error}') from None
    attributes: dict[str, Any] = {}
    while words:
        word = words.pop(0)
        key, equals, value = word.lstrip("-").partition("=")
        if not word.startswith("-"):
            raise TunespaceError(f'cannot read "{word}" in the target "{text}"; write attributes as -key=value')
        if not equals:
            value = words.pop(0) if words and not words[0].startswith("-") else "true"
        attributes[key] = value
    return name, attributes


def typed(kind: str, attributes: Mapping[str, Any], declared: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Convert attributes to TVM's own keys and types. Flags give text, and people quote numbers.

    `declared` has the vendors' attributes that are known, each with a value that shows its type.
    """
    types = {**tvm.target.TargetKind.options_from_name(kind), "multiprocessors": "int"}
    keys = {name.replace("_", "-"): name for name in types}
    result: dict[str, Any] = {}
    for written, value in attributes.items():
        if written.startswith("feature."):
            continue  # TVM derives these
        if "." in written:
            result.update([_vendors_own(written, value, declared or {})])
            continue
        if (key := keys.get(written.lower().replace("_", "-"))) is None:
            raise unknown(f"{kind} target attribute", written, types)
        result[key] = _convert(key, str(types[key]), value)
    return result


def _vendors_own(written: str, value: Any, declared: Mapping[str, Any]) -> tuple[str, Any]:
    """The name and the value of an attribute of the form `vendor.name`, in the type that its vendor gave it."""
    known = [name for name in declared if name.partition(".")[0] == written.lower().partition(".")[0]]
    if not known:  # a target that is written out in full says itself what the vendor's attributes are
        return written.lower(), value
    if (name := {options.key(name): name for name in known}.get(options.key(written))) is None:
        raise unknown("target attribute", written, known)
    example = declared[name]
    hint = tuple[type(example[0]) if example else str, ...] if isinstance(example, list) else type(example)  # type: ignore[misc]
    try:
        return name, json.loads(json.dumps(options.converted(value, hint)))
    except ValueError as error:
        raise TunespaceError(f"target attribute {name} must be {error}, not {value!r:.60}") from None


def _convert(key: str, kind: str, value: Any) -> Any:
    text = str(value).strip().lower()
    if kind == "int":
        if not (text.isascii() and text.isdigit()) or len(text) > 18 or (int(text) == 0 and key != "opt-level"):
            raise TunespaceError(f"target attribute {key} must be a positive whole number, not {value!r}")
        return int(text)
    if kind == "bool":
        if text not in ConfigParser.BOOLEAN_STATES:
            raise TunespaceError(f"target attribute {key} must be true or false, not {value!r}")
        return ConfigParser.BOOLEAN_STATES[text]
    if key == "mtriple":
        _require_triple(text)
    if key == "host":
        host = from_json(value, "the host") if isinstance(value, str) and text.startswith("{") else value
        return typed("llvm", host) if isinstance(host, Mapping) and host.get("kind") == "llvm" else host
    if kind.startswith("Array") and isinstance(value, str):
        return [item.strip() for item in value.split(",")]
    return text if key in ("arch", "mcpu", "mtriple", "kind") and isinstance(value, str) else value


def _require_triple(triple: str) -> None:
    """Refuse a triple that LLVM does not know. TVM would crash on it, and it also names the cross-compiler to run."""
    known = (*map(str, tvm.target.codegen.llvm_get_targets()), "amd64", "i586", "i686", "ppc64", "ppc64le")
    processor = re.sub(
        r"^(arm|thumb)(64|v[4-9](?:a|l|m|r|s|k|em|hl|m\.main|m\.base|\.\d[am])?)$", r"\1", triple.partition("-")[0]
    )
    if not re.fullmatch(r"[a-z][\w.-]*", triple, re.ASCII) or processor not in known:
        raise TunespaceError(f'LLVM knows no triple "{triple[:60]}"; write one such as aarch64-linux-gnu')
