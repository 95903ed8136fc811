"""Set a frozen dataclass's fields from what people write: TOML values, keyword arguments or flag text."""

import dataclasses
import math
import re
import types
import typing
from collections.abc import Mapping
from configparser import ConfigParser
from typing import Any, Literal, TypeVar

from tunespace.errors import TunespaceError, unknown

T = TypeVar("T")

_NOUNS = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}


def key(name: str) -> str:
    """An option's name, whatever its case and whether written with hyphens or underscores."""
    return name.strip().lower().replace("-", "_")


def option_types(cls: type) -> dict[str, Any]:
    hints = typing.get_type_hints(cls)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls) if field.name != "name"}


def options_of(instance: Any, *, all_of_them: bool = False) -> dict[str, Any]:
    """An instance's options as plain values for JSON and TOML. Those outside a lock come only with `all_of_them`."""
    fields = () if all_of_them else dataclasses.fields(instance)
    outside = {field.name for field in fields if field.metadata.get("outside_lock")}

    def plain(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {str(k): plain(v) for k, v in value.items()}
        return [plain(item) for item in value] if isinstance(value, tuple | list) else value

    return {name: plain(getattr(instance, name)) for name in option_types(type(instance)) if name not in outside}


def with_options(instance: T, options: Mapping[str, Any], owner: str) -> T:
    """A copy with `options` set. `owner` names the instance in error messages."""
    if not isinstance(options, Mapping):
        raise TunespaceError(f"the options of {owner} must be a table of names and values, not {options!r:.60}")
    known = option_types(type(instance))
    changes = {}
    for written, value in options.items():
        if (name := key(str(written))) not in known:
            raise unknown(f"option of {owner}:", str(written), known)
        try:
            changes[name] = converted(value, known[name])
        except ValueError as error:
            raise TunespaceError(f"option {name} of {owner} must be {error}, not {value!r:.60}") from None
    try:
        return dataclasses.replace(instance, **changes)  # type: ignore[type-var]
    except ValueError as error:
        raise TunespaceError(f"bad option of {owner}: {error}") from None


def converted(value: Any, hint: Any) -> Any:
    """Convert a value to the type `hint`. The ValueError says what was expected."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    text = value.strip().lower() if isinstance(value, str) else None
    if origin in (types.UnionType, typing.Union):
        if type(None) in arguments and (value is None or text == "none"):
            return None
        return converted(value, next(argument for argument in arguments if argument is not type(None)))
    if origin is Literal:
        for choice in arguments:
            if str(value).strip().lower() == str(choice).lower():
                return choice
        raise ValueError("one of " + ", ".join(map(str, arguments)))
    if origin is tuple:
        items = [item.strip() for item in value.strip("[] ").split(",") if item.strip()] if text is not None else value
        try:
            items = items if isinstance(items, list | tuple) else [items]
            return tuple(converted(item, arguments[0]) for item in items)
        except ValueError as error:
            raise ValueError(f"a list, each item {error}") from None
    if hint not in _NOUNS:
        return value
    if (scalar := _scalar(value, text, hint)) is None:
        raise ValueError(_NOUNS[hint])
    return scalar


def _scalar(value: Any, text: str | None, hint: type) -> Any:
    if hint is str:
        return value if text is not None else None
    if hint is bool:
        return ConfigParser.BOOLEAN_STATES.get(str(value).strip().lower())
    if isinstance(value, bool) or (text is not None and not re.fullmatch(r"[-+]?[\d._]+(e[-+]?\d+)?", text)):
        return None
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    if not math.isfinite(number) or (hint is int and not (number.is_integer() and abs(number) < 2**53)):
        return None
    return hint(number)
