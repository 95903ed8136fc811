"""Recognises a tensor that is computed from 8-bit codes, a zero point and a scale."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from tunespace.api import Declined
from tunespace.kit import ops
from tunespace.kit.ops import Kind, Value
from tunespace.passes.folding import is_constant


@dataclass(frozen=True)
class Quantized:
    """The tensor `(codes - zero) * scale`, of type `dtype`. The zero point and the scale have the rank of the codes."""

    codes: Value
    zero: Value | None
    """It has the type of the codes. None stands for 0."""
    scale: Value | None
    """None stands for 1."""
    dtype: str

    @property
    def terms(self) -> list[Value]:
        return [term for term in (self.zero, self.scale) if term is not None]

    def with_terms(self, change: Callable[[Value], Value]) -> "Quantized":
        zero, scale = (None if term is None else change(term) for term in (self.zero, self.scale))
        return replace(self, zero=zero, scale=scale)

    def is_uniform_along(self, *axes: int) -> bool:
        """Whether one zero point and one scale serve all the positions along these axes."""
        return all(term.shape[axis] == 1 for term in self.terms for axis in axes)

    def usable(self) -> bool | Declined:
        """Whether a product should take the codes in the tensor's place."""
        if self.dtype not in ("int32", "float32"):
            return Declined(f"it multiplies values that are rounded to {self.dtype}")
        if _is_unpacked(self.codes):
            return Declined("an operand has fewer than 8 bits, and stays packed")
        return True


def quantized_form(value: Value) -> Quantized | None:
    """Read a value as a quantised tensor, looking through the views that follow the arithmetic."""
    name = value.op.name
    if name == "transpose" and (source := quantized_form(value.inputs[0])):
        order = value.attributes["order"]
        return replace(source.with_terms(lambda term: ops.permute(term, order)), codes=ops.permute(source.codes, order))
    if name == "reshape" and (source := quantized_form(value.inputs[0])):
        if any(term.count != 1 for term in source.terms):
            return None
        reshaped = source.with_terms(lambda term: ops.reshape(term, [1] * value.rank))
        return replace(reshaped, codes=ops.reshape(source.codes, value.shape))
    if name == "cast" and value.dtype in ("float16", "bfloat16") and (source := quantized_form(value.inputs[0])):
        return replace(source, dtype=value.dtype)
    if name == "multiply" and value.dtype == "float32":
        for whole, scale in (value.inputs, value.inputs[::-1]):
            if whole.op.name == "cast" and whole.shape == value.shape and (source := _centred(whole.inputs[0])):
                return replace(source, scale=_with_rank(scale, value.rank), dtype=value.dtype)
    return _centred(value) if value.dtype == "int32" else None


def _centred(value: Value) -> Quantized | None:
    """Read integers as 8-bit codes, from which a zero point of the same type may have been subtracted."""
    if value.dtype in ("int8", "uint8"):
        return Quantized(value, None, None, "int32")
    if value.dtype != "int32":
        return None
    wide, *subtracted = value.inputs if value.op.name == "subtract" else [value]
    if wide.op.name != "cast" or wide.shape != value.shape or (codes := wide.inputs[0]).dtype not in ("int8", "uint8"):
        return None
    if not subtracted or (is_constant(subtracted[0]) and not ops.contents_of(subtracted[0]).any()):
        return Quantized(codes, None, None, "int32")
    zero = _narrowed(subtracted[0], codes.dtype)
    return None if zero is None else Quantized(codes, _with_rank(zero, value.rank), None, "int32")


def _narrowed(value: Value, dtype: str) -> Value | None:
    """The same integers in a narrower type, or None if they are not known to fit."""
    if value.op.name == "cast" and value.inputs[0].dtype == dtype:
        return value.inputs[0]
    if not is_constant(value):
        return None
    contents = ops.contents_of(value)
    return ops.constant(contents, dtype) if (contents.astype(dtype) == contents).all() else None


def _with_rank(term: Value, rank: int) -> Value:
    return ops.reshape(term, (1,) * (rank - term.rank) + term.shape)


def _is_unpacked(codes: Value) -> bool:
    """Whether codes are taken out of the bits of a tensor that holds several of them in each element."""
    while codes.op.name not in ("unpack", "right_shift"):
        if codes.op.kind not in (Kind.ELEMENTWISE, Kind.MOVEMENT) or codes.inputs[0].is_float:
            return False
        codes = codes.inputs[0]
    return True
