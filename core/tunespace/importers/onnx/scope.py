"""Converting the nodes of one ONNX graph or function, each by its converter or else by ONNX's own definition."""

from __future__ import annotations

import inspect
from collections import ChainMap
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, TypeVar

import onnx
from onnx import defs, helper

from tunespace.importers.onnx.packed import FourBit
from tunespace.importers.onnx.tensors import dtype_of, initializer_value, size_stated_by
from tunespace.kit import ops
from tunespace.kit.ops import CannotConvert, Value

Converter = Callable[..., Any]
"""Takes a node's inputs by position, and its attributes by keyword. It may also ask for `node`, a NodeContext.

It returns a value, or a sequence with one for each output.
"""

F = TypeVar("F", bound=Converter)

_OLDEST_OPSET = 7  # before it, broadcasting was an attribute with rules of its own
_DEEPEST = 64


def takes_attributes_of(other: Converter) -> Callable[[Converter], Converter]:
    """A decorator for a converter that hands its attributes on, and so reads those that `other` does."""

    def mark(converter: Converter) -> Converter:
        converter.__wrapped__ = other  # type: ignore[attr-defined]
        return converter

    return mark


def reads_four_bits(converter: F) -> F:
    """A decorator for a converter whose inputs may be `FourBit`s. Any other refuses them."""
    converter.reads_four_bits = True  # type: ignore[attr-defined]
    return converter


@dataclass(frozen=True)
class NodeContext:
    operator: str
    opset: int
    """The version of the operator's own domain."""
    input_names: Sequence[str]
    output_names: Sequence[str]
    """An optional input or output that the node leaves out has an empty name, or is not listed."""
    scope: Scope

    @property
    def outputs(self) -> int:
        return len(self.output_names)


def origin_of(node: Any) -> ops.Origin:
    return ops.Origin(node.name or next(filter(None, node.output), "without a name"), node.op_type)


@dataclass(frozen=True)
class Scope:
    converters: Mapping[str, Mapping[str, Converter]]
    """The converters by domain, and then by operator. The domain of ONNX's own operators is the empty string."""
    functions: Mapping[tuple[str, str, str], Any]
    opsets: Mapping[str, int]
    unrolled_steps: int
    stated_types: Mapping[str, Any]
    """The types that the model states for the tensors of its main graph."""
    values: MutableMapping[str, Value | FourBit] = field(default_factory=dict)
    attributes: Mapping[str, Any] = field(default_factory=dict)
    """Inside a function: the attributes of the node that calls it."""
    depth: int = 0

    @staticmethod
    def of_model(model: Any, converters: Mapping[str, Mapping[str, Converter]], unrolled_steps: int) -> Scope:
        functions = {(each.domain, each.name, each.overload): each for each in model.functions}
        stated = {each.name: each.type for each in (*model.graph.input, *model.graph.value_info, *model.graph.output)}
        return Scope(converters, functions, _opsets(model), unrolled_steps, stated)

    def stated_size(self, tensor: str, axis: int) -> int | str | None:
        """The number or the name that the model states for one extent of a tensor, or None if it states neither."""
        if self.depth or tensor not in self.stated_types:
            return None
        dimensions = self.stated_types[tensor].tensor_type.shape.dim
        return size_stated_by(dimensions[axis]) if axis < len(dimensions) else None

    def call(self, graph: Any, *arguments: Value) -> list[Value]:
        """Convert the body of a branch or a loop, which sees this scope's values."""
        given: dict[str, Value | FourBit] = {
            each.name: value for each, value in zip(graph.input, arguments, strict=True)
        }
        return replace(self, values=ChainMap(given, self.values), depth=self.depth + 1).convert(graph)

    def convert(self, graph: Any) -> list[Value]:
        for tensor in graph.initializer:
            with ops.converting(ops.Origin(tensor.name, "initializer")):
                self.values[tensor.name] = initializer_value(tensor)
        declared = {} if self.depth else {each.name: each.type for each in (*graph.value_info, *graph.output)}
        for node in graph.node:
            if self.depth:
                self._convert_node(node)
                continue
            with ops.converting(origin_of(node)):
                self._convert_node(node)
                for name in filter(declared.__contains__, node.output):
                    _require_as_declared(self.value(name), declared[name].tensor_type)
        with ops.converting(ops.Origin(graph.name or "graph", "outputs")):
            return [self.value(output.name) for output in graph.output]

    def value(self, name: str) -> Value:
        """The value of a tensor that has one of the graph's types."""
        if isinstance(found := self._tensor(name), FourBit):
            raise CannotConvert(f"it reads {name}, which has the type {found.dtype}", "apply DequantizeLinear first")
        return found

    def _tensor(self, name: str) -> Value | FourBit:
        if name not in self.values:
            raise CannotConvert(f"no earlier node gives {name}", "put the model's nodes in order, or correct it")
        return self.values[name]

    def _convert_node(self, node: Any) -> None:
        domain = "" if node.domain == "ai.onnx" else node.domain
        function = self.functions.get((node.domain, node.op_type, node.overload))
        converter = self.converters.get(domain, {}).get(node.op_type)
        read = self._tensor if function is not None or hasattr(converter, "reads_four_bits") else self.value
        inputs: list[Any] = [read(name) if name else None for name in node.input]
        while inputs and inputs[-1] is None:
            inputs.pop()
        attributes = {
            each.name: self.attributes.get(each.ref_attr_name) if each.ref_attr_name else each
            for each in node.attribute
        }
        attributes = {name: attribute for name, attribute in attributes.items() if attribute is not None}
        results: Sequence[Value | None]
        if function is not None:
            defaults = {each.name: each for each in function.attribute_proto}
            results = self._inline(function, inputs, defaults | attributes)
        elif converter is not None:
            results = self._by_converter(node, domain, inputs, attributes)
        else:
            results = self._by_definition(node, domain, inputs, attributes)
        if any(node.output[len(results) :]):
            raise CannotConvert(f"only the first {len(results)} outputs of {node.op_type} are supported")
        self.values.update({name: value for name, value in zip(node.output, results, strict=False) if name and value})

    def _by_converter(
        self, node: Any, domain: str, inputs: Sequence[Value | None], attributes: Mapping[str, Any]
    ) -> Sequence[Value]:
        opset = self.opsets.get(domain, 1)
        if not domain and opset < _OLDEST_OPSET and defs.get_schema(node.op_type, _OLDEST_OPSET).since_version > opset:
            raise CannotConvert(f"the model has opset {opset}", "upgrade it with onnx.version_converter")
        converter = self.converters[domain][node.op_type]
        keywords = {name: _attribute_value(attribute) for name, attribute in attributes.items()}
        if unread := sorted(keywords.keys() - (_keywords_of(converter) - {"node"})):
            raise CannotConvert(f"the attribute {unread[0]} of {node.op_type} is not supported")
        if "node" in _keywords_of(converter):
            keywords["node"] = NodeContext(node.op_type, opset, tuple(node.input), tuple(node.output), self)
        results = converter(*inputs, **keywords)
        return [results] if isinstance(results, Value) else results

    def _by_definition(
        self, node: Any, domain: str, inputs: Sequence[Value | None], attributes: Mapping[str, Any]
    ) -> Sequence[Value | None]:
        """Expand an operator that ONNX defines as a function of others."""
        opset, name = self.opsets.get(domain, 1), f"{domain}.{node.op_type}".lstrip(".")
        schema = defs.get_schema(node.op_type, opset, domain) if defs.has(node.op_type, opset, domain) else None
        versions = (
            [*schema.context_dependent_function_opset_versions, *schema.function_opset_versions] if schema else []
        )
        if schema is None or not versions:
            raise CannotConvert(f"tunespace has no conversion of {name}")
        if unread := sorted(attributes.keys() - schema.attributes.keys()):
            raise CannotConvert(f"the attribute {unread[0]} of {name} is not supported")
        version = max((each for each in versions if each <= opset), default=min(versions))
        if version in schema.context_dependent_function_opset_versions:
            call = helper.make_node(node.op_type, node.input, node.output, domain=node.domain)
            for key, attribute in attributes.items():
                call.attribute.append(attribute)
                call.attribute[-1].name = key
            types = [_type_of(value).SerializeToString() for value in (*inputs, *[None] * len(node.input))]
            text = schema.get_context_dependent_function_with_opset_version(
                version, call.SerializeToString(), types[: len(node.input)]
            )
        else:
            text = schema.get_function_with_opset_version(version)
        if not (function := onnx.FunctionProto.FromString(text)).node:
            raise CannotConvert(f"ONNX does not define {name} for these inputs and attributes")
        defaults = {key: each.default_value for key, each in schema.attributes.items() if each.default_value.type}
        return self._inline(function, inputs, defaults | dict(attributes))

    def _inline(self, function: Any, inputs: Sequence[Value | None], attributes: Mapping[str, Any]) -> list[Any]:
        if self.depth > _DEEPEST:
            raise CannotConvert(f"functions are nested more than {_DEEPEST} deep", "remove the recursion")
        values: dict[str, Any] = dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False))
        opsets = {**self.opsets, **_opsets(function)}
        inner = replace(self, values=values, attributes=attributes, opsets=opsets, depth=self.depth + 1)
        for node in function.node:
            inner._convert_node(node)
        return [values.get(name) for name in function.output]


def _opsets(owner: Any) -> dict[str, int]:
    return {"" if each.domain == "ai.onnx" else each.domain: each.version for each in owner.opset_import}


@cache
def _keywords_of(converter: Converter) -> set[str]:
    parameters = inspect.signature(converter).parameters.values()
    return {each.name for each in parameters if each.kind is each.KEYWORD_ONLY or each.default is not each.empty}


def _attribute_value(attribute: Any) -> Any:
    value = helper.get_attribute_value(attribute)
    if attribute.type == attribute.STRINGS:
        return [item.decode() for item in value]
    return value.decode() if attribute.type == attribute.STRING else value


def _type_of(value: Value | None) -> Any:
    if value is None:
        return onnx.TypeProto()
    shape = [size if isinstance(size, int) else str(size) for size in value.shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(ops.numpy_dtype(value.dtype)), shape)


def _require_as_declared(value: Value, declared: Any) -> None:
    """Compare a result with the type and the fixed extents that ONNX states for it."""
    dtype = dtype_of(declared.elem_type) if declared.elem_type else value.dtype
    sizes = [
        each.dim_value if each.HasField("dim_value") and each.dim_value >= 0 else "?" for each in declared.shape.dim
    ]
    differ = (isinstance(a, int) and isinstance(b, int) and a != b for a, b in zip(sizes, value.shape, strict=False))
    if dtype != value.dtype or (declared.HasField("shape") and (len(sizes) != value.rank or any(differ))):
        raise CannotConvert(
            f"its result is {value.dtype}{list(value.shape)}, and the model says {dtype}[{', '.join(map(str, sizes))}]",
            "correct the model's stated shapes if they are out of date",
        )
