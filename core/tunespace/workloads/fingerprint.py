"""A hash of what a function computes.

TVM's structural hash changes between versions, and with names, attributes and index width. This one is
taken over a text of our own, which leaves those out and keeps everything else.
"""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tvm import s_tir, tirx
from tvm.ir import Op, PrimType, Var

from tunespace.api import ir
from tunespace.errors import TunespaceError

MAX_NESTING = 1000

_INDEX_TYPES = ("int32", "int64")
_BINARY = "Add Sub Mul Div Mod FloorDiv FloorMod Min Max EQ NE LT LE GT GE And Or"

# Listed here, and not read from TVM's reflection, so that a new field there changes no fingerprint.
_FIELDS = {
    **dict.fromkeys(_BINARY.split(), ("a", "b")),
    "Bind": ("var", "value"),
    "BufferStore": ("buffer", "indices", "value"),
    "Call": ("op", "args", "attrs"),
    "Cast": ("value",),
    "For": ("loop_var", "min", "extent", "step", "kind", "thread_binding", "annotations", "body"),
    "IfThenElse": ("condition", "then_case", "else_case"),
    "IterVar": ("var", "dom", "iter_type", "thread_tag"),
    "Not": ("a",),
    "Range": ("min", "extent"),
    "SBlock": ("iter_vars", "alloc_buffers", "match_buffers", "init", "body"),
    "SBlockRealize": ("iter_values", "predicate", "block"),
    "Select": ("condition", "true_value", "false_value"),
    "SeqStmt": ("seq",),
    "TensorLoad": ("source", "indices"),
}


def fingerprint(func: tirx.PrimFunc, *, numbers: bool = True) -> str:
    """Without `numbers`, it is the same for one computation at any sizes."""
    scalars = [x for x in func.params if not ir.is_buffer(x)]
    text = " ".join(_Printer(scalars, numbers).flattened([[ir.dtype_of(x) for x in scalars], func.params, func.body]))
    return hashlib.sha256(text.encode()).hexdigest()[:32]


class _Printer:
    def __init__(self, scalars: list[Var], with_values: bool) -> None:
        self._numbers: dict[Var, int] = {}
        self._data, self._with_values = set(scalars), with_values

    def flattened(self, root: Any) -> Iterator[str]:
        """`tokens` yields words, and the tokens of parts. Python's own stack would not hold a long sum."""
        stack = [self.tokens(root)]
        while stack:
            if (item := next(stack[-1], None)) is None:
                stack.pop()
            elif isinstance(item, str):
                yield item
            else:
                stack.append(item)
                if len(stack) > 2 * MAX_NESTING:  # a node, and the list of its fields
                    raise TunespaceError(f"the function is nested more than {MAX_NESTING} deep; split its expression")

    def tokens(self, node: Any) -> Iterator[Any]:
        if node is None or isinstance(node, bool | int | float | str):
            yield repr(str(node) if isinstance(node, str) else node)
        elif isinstance(node, Var):
            yield from self._variable(node)
        elif isinstance(node, tirx.IntImm | tirx.FloatImm):
            yield f"{self._type(node)}:{node.value if self._with_values else 0!r}"
        elif isinstance(node, Op):
            yield node.name.rpartition(".")[2]
        elif isinstance(node, PrimType):
            yield str(node.dtype)
        elif isinstance(node, Mapping):
            yield self.tokens(sorted(((str(k), v) for k, v in node.items()), key=lambda x: x[0]))
        elif isinstance(node, Sequence):
            yield "["
            for item in node:
                yield self.tokens(item)
            yield "]"
        elif isinstance(node, tirx.Cast) and self._is_index(node) and self._is_index(node.value):
            yield self.tokens(node.value)
        else:
            yield from self._node(node)

    def _node(self, node: Any) -> Iterator[Any]:
        kind = type(node).__name__
        if isinstance(node, tirx.Bind | tirx.Let) and not self._is_index(node.value):
            self._data.add(node.var)
        yield kind
        if kind in ("Cast", "Call"):
            yield "index" if self._is_index(node) else str(node.ty)
        yield self.tokens([getattr(node, x) for x in _FIELDS.get(kind) or _reflected_fields(node)])
        if isinstance(node, s_tir.SBlock):  # other annotations are hints; a pragma can bring in code
            yield self.tokens({k: v for k, v in node.annotations.items() if "pragma" in k})

    def _variable(self, var: Var) -> Iterator[Any]:
        is_new = var not in self._numbers
        yield f"%{self._numbers.setdefault(var, len(self._numbers))}"
        if is_new and ir.is_buffer(var):
            yield self.tokens([ir.dtype_of(var), var.scope(), var.shape, var.strides, var.elem_offset])

    def _type(self, value: Any) -> str:
        return "index" if ir.dtype_of(value) in _INDEX_TYPES else ir.dtype_of(value)

    def _is_index(self, value: Any) -> bool:
        """An integer made of loop variables and constants alone. The width of data does matter."""
        if not isinstance(value.ty, PrimType) or ir.dtype_of(value) not in _INDEX_TYPES:
            return False
        return not ir.loads(value) and not self._data.intersection(ir.variables(value))


def _reflected_fields(node: Any) -> list[str]:
    names, info = [], type(node).__tvm_ffi_type_info__
    while info is not None:
        names += [x.name for x in info.fields if x.name not in ("span", "name", "name_hint")]
        info = info.parent_type_info
    return sorted(names)
