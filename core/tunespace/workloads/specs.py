"""Reads `OPERATOR:SIZES:DTYPE[:key=value...][+epilogue...]`."""

import inspect
import re
from dataclasses import dataclass

from tvm import te, tirx

from tunespace.api import Operator, OperatorTypes
from tunespace.errors import TunespaceError, unknown
from tunespace.kit import with_constants
from tunespace.space.registry import installed
from tunespace.workloads.epilogues import EPILOGUES, finish

_DTYPES = {
    "f64": ("float64", "fp64", "double"),
    "f32": ("float32", "fp32", "float", "single"),
    "f16": ("float16", "fp16", "half"),
    "bf16": ("bfloat16", "bfloat"),
    "e4m3": ("float8_e4m3fn", "fp8", "f8", "float8"),
    "e5m2": ("float8_e5m2",),
    "i8": ("int8", "s8"),
    "u8": ("uint8",),
    "i16": ("int16",),
    "i32": ("int32", "s32", "int"),
}
_MAX_STEPS, _MAX_LENGTH = 32, 1000
_CONSTANT = "constant"  # an option of every operator: the position of an input that is the same at every call
_SHORT = {spelling: short for short, names in _DTYPES.items() for spelling in (short, *names)}
_PAIRS = {"u8i8": ("u8", "i8"), "u8s8": ("u8", "i8"), "i8u8": ("i8", "u8")}


@dataclass(frozen=True)
class Spec:
    operator: str
    sizes: tuple[int, ...]
    dtypes: tuple[str, ...]
    """The types of the inputs, the sum and the output, as far as the spec gives them."""
    options: dict[str, int | str]
    epilogues: tuple[str, ...]

    def __str__(self) -> str:
        options = [f"{k}={v}" for k, v in sorted(self.options.items())]
        head = ":".join([self.operator, "x".join(map(str, self.sizes)), *self.dtypes, *options])
        return "+".join([head, *self.epilogues])

    @property
    def types(self) -> OperatorTypes:
        a, b = _PAIRS.get(self.dtypes[0], self.dtypes[:1] * 2)
        integer = a[0] in "iu"
        accumulator = self.dtypes[1] if len(self.dtypes) > 1 else "i32" if integer else "f64" if a == "f64" else "f32"
        output = self.dtypes[2] if len(self.dtypes) > 2 else accumulator if integer else "bf16" if a[0] == "e" else a
        return OperatorTypes(*(_DTYPES[dtype][0] for dtype in (a, b, accumulator, output)))

    def function(self) -> tirx.PrimFunc:
        options = {key: value for key, value in self.options.items() if key != _CONSTANT}
        operator = operators()[self.operator]
        inputs, result = operator.make(self.types, *self.sizes, **options)
        extra, result = finish(result, self.epilogues, self.types)
        constants = [int(self.options[_CONSTANT])] if _CONSTANT in self.options else []
        constants += operator.constant_inputs(**options)
        return with_constants(te.create_prim_func([*inputs, *extra, result]), constants)


def operators() -> dict[str, Operator]:
    return {operator.name: operator for operator in installed().of_type(Operator)}


def _squashed(name: str) -> str:
    return re.sub("[-_]", "", name.lower())


def parse_spec(text: str) -> Spec:
    head, *epilogues = "".join(text.lower().split()).split("+")
    if len(epilogues) > _MAX_STEPS or len(text) > _MAX_LENGTH:
        raise TunespaceError(
            f"a spec may have {_MAX_STEPS} steps and {_MAX_LENGTH} characters; write a file.py for more"
        )
    name, *parts = head.split(":")
    known = operators()
    spellings = {_squashed(alias): name for name, each in known.items() for alias in each.aliases}
    if (operator := (spellings | {_squashed(name): name for name in known}).get(_squashed(name))) is None:
        raise unknown("operator", name, known)
    form = f"{operator}:{known[operator].sizes}:DTYPE"
    sizes = re.split("[x\u00d7*]", parts[0]) if parts else []
    are_numbers = all(re.fullmatch("0*[1-9][0-9]{0,9}", size) for size in sizes)
    if not are_numbers or len(sizes) != form.count("x", len(operator)) + 1:
        raise TunespaceError(f'cannot read the sizes in "{text}"; write {form}, with positive whole numbers')
    dtypes = [part for part in parts[1:] if "=" not in part]
    if not 1 <= len(dtypes) <= 3:
        raise TunespaceError(f'"{text}" needs a DTYPE, which is IN[:ACC[:OUT]]: write {form}, with f32 or f16:f32:f16')
    for epilogue in epilogues:
        if epilogue not in EPILOGUES:
            raise unknown("epilogue", epilogue, EPILOGUES)
    options = dict(_option(operator, part) for part in parts[1:] if "=" in part)
    names = tuple(_dtype(dtype, first=i == 0) for i, dtype in enumerate(dtypes))
    return Spec(operator, tuple(map(int, sizes)), names, options, tuple(epilogues))


def _dtype(text: str, *, first: bool) -> str:
    if first and text in _PAIRS:
        return "".join(_PAIRS[text])
    if text not in _SHORT:
        raise TunespaceError(f'unknown dtype "{text}"; choose from {", ".join(_DTYPES)}')
    return _SHORT[text]


def _option(operator: str, text: str) -> tuple[str, int | str]:
    key, _, value = text.partition("=")
    parameters = inspect.signature(operators()[operator].make).parameters.values()
    known = {parameter.name: parameter.default for parameter in parameters if parameter.kind == parameter.KEYWORD_ONLY}
    if key not in (*known, _CONSTANT):
        raise unknown(f"{operator} option", key, known)
    if isinstance(known.get(key), str):
        if not re.fullmatch("[a-z][a-z0-9_]{0,31}", value):
            raise TunespaceError(f'{operator} option {key} must be a word, not "{value}"')
        return key, value
    if not re.fullmatch("[0-9]{1,6}", value):
        raise TunespaceError(f'{operator} option {key} must be a whole number, not "{value}"')
    return key, int(value)
