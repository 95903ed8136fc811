"""The operators that a workload spec, such as `matmul:512x512x512:f32`, can name."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from tvm import te

from tunespace.api.component import Component


@dataclass(frozen=True)
class OperatorTypes:
    """The types that a spec gives: of the two operands, of the sum, and of the output."""

    a: str
    b: str
    accumulator: str
    output: str


@dataclass(frozen=True)
class Operator(Component):
    """A kind of workload. Its name is the first word of its specs."""

    kind: ClassVar[str] = "operator"
    sizes: ClassVar[str] = "N"
    """The names of the sizes that a spec gives, such as `MxNxK`."""
    aliases: ClassVar[tuple[str, ...]] = ()

    def make(self, types: OperatorTypes, *sizes: Any, **options: Any) -> tuple[list[te.Tensor], te.Tensor]:
        """Return the inputs, and the result in the accumulator's type. Raise ValueError to refuse the sizes.

        The keyword-only parameters of an override are the spec's options, and take whole numbers. One whose
        default is text takes a word.
        """
        raise NotImplementedError

    def constant_inputs(self, **options: Any) -> Sequence[int]:
        """The positions of the inputs that are the same at every call, with these options."""
        return ()
