"""Reading a model's file or object into a graph, and running the original to check the result against."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

from numpy.typing import NDArray

from tunespace.api.component import Declined, SpaceMember

if TYPE_CHECKING:
    from tunespace.kit.ops import Graph, Origin, Size, Value

Arrays: TypeAlias = Mapping[str, NDArray[Any]]

Declare: TypeAlias = Callable[[Mapping[str, tuple[Sequence["Size"], str]]], dict[str, "Value"]]
"""Takes each input's shape and type by name, and returns the graph's inputs, with the shapes that the user fixed."""


@dataclass(frozen=True)
class SourceNode:
    """A node of the original, with the names of the tensors that it reads and gives."""

    origin: Origin
    operands: Sequence[str]
    results: Sequence[str]


class Original:
    """A model as its own framework runs it."""

    name: str = "the original"
    runs_apart: bool = False
    """If true, the object is pickled and runs in a worker process, where it may crash or take much memory."""

    def run(self, inputs: Arrays) -> Arrays | Declined:
        """Return the outputs by name, or why the model cannot run here."""
        return Declined("its importer cannot run it")

    def run_nodes(self, inputs: Arrays, tensors: Arrays) -> Arrays | Declined:
        """Return every node's results by name. A node reads its operands from `tensors`, where they are there."""
        return Declined("its importer cannot run single nodes")


@dataclass(frozen=True)
class Imported:
    graph: Graph
    """Its `watched` values are the nodes' results, by name."""
    nodes: Sequence[SourceNode] = ()
    original: Original = field(default_factory=Original)
    examples: Arrays = field(default_factory=dict)
    """The inputs that the model was exported with, if its format keeps them."""
    state: Mapping[str, Value] = field(default_factory=dict)
    """The tensors that the model keeps between calls, each with its first value, which is a constant.

    Each is an input of the graph, and also an output of the same name if this call changes it. The original takes and
    returns them likewise.
    """


@dataclass(frozen=True)
class Importer(SpaceMember):
    """Reads one format of model."""

    kind: ClassVar[str] = "importer"
    suffixes: ClassVar[tuple[str, ...]] = ()
    """The endings of the files that it reads, in lower case, such as `.onnx`."""

    def accepts(self, model: object) -> bool:
        """Whether `model` is an object of this importer's framework."""
        return False

    def read(self, model: Any, declare: Declare) -> Imported:
        """Convert an accepted object, or the file at a Path. Convert each node inside `ops.converting`."""
        raise NotImplementedError

    def read_entries(self, models: Mapping[str, Any], declare: Mapping[str, Declare]) -> dict[str, Imported]:
        """Convert a model's entry points. Override this if what one of them changes can be a constant to another."""
        return {name: self.read(model, declare[name]) for name, model in models.items()}
