"""Sending a script's own objects to a worker, which has never run the script."""

import io
import pickletools
from collections.abc import Callable, Mapping
from types import CodeType
from typing import Any

import cloudpickle
from tvm.ir.utils import derived_object
from tvm.s_tir import TensorIntrin


class _Pickler(cloudpickle.Pickler):
    """Also pickles the classes that TVM's `derived_object` makes, such as a `PyScheduleRule`, and their instances."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):  # cloudpickle would drop its file's name, which a rule's fault has to give
            return _code_in_file, (*self.dispatch_table[CodeType](value), value.co_filename)
        if isinstance(value, type) and _is_derived(value):
            return derived_object, (value._cls,)  # type: ignore[attr-defined]
        if _is_derived(type(value)):
            fields = {name: field for name, field in vars(value._inst).items() if name != "_outer"}
            return _derived_instance, (value._cls, fields)
        return super().reducer_override(value)


def _code_in_file(make: Callable[..., CodeType], arguments: tuple[Any, ...], file: str) -> CodeType:
    return make(*arguments).replace(co_filename=file)


def _is_derived(cls: type) -> bool:
    return vars(cls).get("_type") == "TVMDerivedObject"


def _derived_instance(cls: type, fields: Mapping[str, Any]) -> Any:
    """An instance with these fields. Its constructor's arguments are lost, so a subclass stands in that has none."""
    members = {"__init__": lambda self: self.__dict__.update(fields), "__module__": cls.__module__}
    return derived_object(type(cls.__name__, (cls,), members))()


def dumps(value: Any) -> bytes:
    with io.BytesIO() as file:
        _Pickler(file).dump(value)
        return file.getvalue()


def intrinsics_named_in(pickled: bytes) -> dict[str, TensorIntrin]:
    """The tensor intrinsics of this process whose names occur in a pickle: in a trace, a field or a rule's code."""
    texts = sorted({text for _, text, _ in pickletools.genops(pickled) if isinstance(text, str) and text.isprintable()})
    return {name: found for name in texts if (found := TensorIntrin.get(name, allow_missing=True)) is not None}
