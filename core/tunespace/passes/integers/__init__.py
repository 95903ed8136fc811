"""Products of 8-bit tensors that a model writes in a wider type, put back into 8 bits.

A quantised tensor stands for `(codes - zero) * scale`, and models multiply those wide values. Where the zero points and
the scales do not change along the sum, the codes can be multiplied as they are, and the rest moves into the epilogue.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from tunespace.api import Declined, GraphPass, PassContext, Phase
from tunespace.kit import ops
from tunespace.kit.ops import Graph, Kind, Value
from tunespace.passes.integers.operands import quantized_form
from tunespace.passes.integers.products import integer_convolution, integer_matmul


@dataclass(frozen=True)
class IntegerProducts(GraphPass):
    """Multiply two quantised 8-bit tensors as integers, and apply their zero points and scales to the sums."""

    name: str = "integer-products"

    phase = Phase.PREPARE
    before = ("simplify",)  # which moves scalings away from the tensors that they belong to

    def apply(self, graph: Graph, context: PassContext) -> Graph | Declined:
        def narrowed(value: Value, _: Mapping[Value, int]) -> Value | None:
            if value.op.kind is not Kind.PRODUCT:
                return None
            a, b = map(quantized_form, value.inputs)
            if a is None or b is None:
                return None
            multiply = integer_matmul if value.op.name == "matmul" else integer_convolution
            result = a.usable() and b.usable() and multiply(value, a, b)
            context.report(value, result if isinstance(result, Declined) else "multiplies in 8 bits, and sums in int32")
            return result if isinstance(result, Value) else None

        result = ops.rewritten(graph, narrowed)
        return result if result is not graph else Declined("finds no product of two quantised 8-bit tensors")
