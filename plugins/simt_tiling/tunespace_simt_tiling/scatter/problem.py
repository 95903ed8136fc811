"""A scatter's expressions as C++."""

from collections.abc import Mapping
from dataclasses import dataclass
from importlib.resources import files

from tvm import tirx
from tvm.ir import Expr, TensorLoad, Var

from tunespace.api import Declined
from tunespace.kit import cuda, find_scatter, ir
from tunespace_simt_tiling.sources import source_of


@dataclass(frozen=True, eq=False)
class Scatter:
    """The three texts are C++. They name `outer`, `step`, `inner`, and `pI` for the parameter at position I."""

    parameters: list[Var]
    result: Var
    updates: int
    moves_rows: bool
    start: str
    """The element in row `step`, before any update."""
    destination: str
    """The row that update number `step` goes to."""
    updated: str
    """An element after update number `step`. It also names `current`, the element before."""
    dtypes: set[str]

    @property
    def shape(self) -> tuple[int, ...]:
        return ir.shape_of(self.result)

    @property
    def columns(self) -> int:
        """The destinations of one update."""
        return 1 if self.moves_rows else self.shape[2]

    def source(self, constants: Mapping[str, int], file: str, calls: Mapping[str, str]) -> str:
        """The kernels in one of this package's files, after the constants and the `Problem` that they use.

        `calls` has the statement of each function that is launched. It names `problem`, and `memory`, which is the
        function's first argument.
        """
        types = [cuda.storage_type(ir.dtype_of(each)) + "*" * ir.is_buffer(each) for each in self.parameters]
        given = ", ".join(f"{'void*' if name.endswith('*') else name} p{n}" for n, name in enumerate(types))
        fields = ", ".join(f"({name})p{n}" for n, name in enumerate(types))
        place = "int64_t outer, int64_t step, int64_t inner"
        definitions = [
            *(f"#include <{header}>" for header in sorted({cuda.HEADERS[x] for x in self.dtypes & {*cuda.HEADERS}})),
            cuda.HELPERS,
            f"using Element = {cuda.storage_type(ir.dtype_of(self.result))};",
            "struct Problem {",
            *(f"  {name} p{position};" for position, name in enumerate(types)),
            f"  DEVICE Element* result() const {{ return p{self.parameters.index(self.result)}; }}",
            f"  DEVICE Element start({place}) const {{ return Element({self.start}); }}",
            f"  DEVICE int destination({place}) const {{ return {self.destination}; }}",
            f"  DEVICE Element updated({place}, Element current) const {{ return Element({self.updated}); }}",
            "};",
            files(__package__).joinpath(file).read_text(encoding="utf-8"),
        ]
        start = f"const Problem problem = {{{fields}}}"
        launched = {f"{name}(void* memory, {given})": f"{start}; {call}" for name, call in calls.items()}
        return source_of(constants, definitions, launched)


def read_scatter(func: tirx.PrimFunc) -> Scatter | Declined:
    if isinstance(found := find_scatter(func), Declined):
        return found
    result, names = found.result, {parameter: f"p{position}" for position, parameter in enumerate(found.parameters)}
    names |= {found.outer: "outer", found.step: "step", found.inner: "inner"}

    def element(load: TensorLoad) -> str:
        if load.source.same_as(result):
            return "current"
        return f"{names[load.source]}[{text(ir.flat_index(load.source, list(load.indices)))}]"

    def text(value: Expr) -> str:
        return cuda.expression(value, names, element)

    try:
        texts = text(found.start), text(found.destination), text(found.updated)
    except cuda.Unsupported as error:
        return Declined(f"uses {error}, which has no translation to CUDA here")
    return Scatter(list(found.parameters), result, found.updates, found.moves_rows, *texts, ir.types_in(func))
