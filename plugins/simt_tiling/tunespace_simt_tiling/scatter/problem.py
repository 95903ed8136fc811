"""A scatter's expressions as C++."""

from collections.abc import Mapping
from dataclasses import dataclass
from importlib.resources import files

from tvm import tirx
from tvm.ir import Call, Expr, TensorLoad, Var

from tunespace.api import Declined
from tunespace.kit import ScatterProblem, cuda, find_scatter, ir
from tunespace_simt_tiling.sources import source_of

_PLACE = "int64_t outer, int64_t step, int64_t inner"


@dataclass(frozen=True)
class Formula:
    """An element's value in two steps: loads into the fields of `loaded`, and then an expression of those.

    The compiler merges the loads of neighbouring elements into a vector only if no conversion stands between them.
    """

    loads: list[tuple[str, str]]
    """The type and the expression of each field."""
    value: str

    def members(self, name: str, further_parameters: str = "") -> list[str]:
        """The type `NameLoads`, and the methods `load_name` and `name`."""
        struct, numbered = f"{name.title()}Loads", list(enumerate(self.loads))
        fields = "".join(f" {kind} field{n};" for n, (kind, _) in numbered)
        loading = "".join(f" loaded.field{n} = {load};" for n, (_, load) in numbered)
        parameters = f"{_PLACE}, const {struct}& loaded{further_parameters}"
        return [
            f"  struct {struct} {{{fields} }};",
            f"  DEVICE {struct} load_{name}({_PLACE}) const {{ {struct} loaded;{loading} return loaded; }}",
            f"  DEVICE Element {name}({parameters}) const {{ return Element({self.value}); }}",
        ]


@dataclass(frozen=True, eq=False)
class Scatter:
    """The texts are C++. They name `outer`, `step`, `inner`, and `pI` for the parameter at position I."""

    parameters: list[Var]
    result: Var
    updates: int
    moves_rows: bool
    shares_destinations: bool
    """Whether an update goes to the same row in every matrix."""
    start: Formula | None
    """The element in row `step`, before any update. It is None if the result is updated where it lies."""
    destination: str
    """The row that update number `step` goes to."""
    updated: Formula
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
        fields = ", ".join(
            f"tensor_at<{name[:-1]}>(p{n})" if name.endswith("*") else f"p{n}" for n, name in enumerate(types)
        )
        definitions = [
            *(f"#include <{header}>" for header in sorted({cuda.HEADERS[x] for x in self.dtypes & {*cuda.HEADERS}})),
            cuda.HELPERS,
            f"using Element = {cuda.storage_type(ir.dtype_of(self.result))};",
            "struct Problem {",
            *(f"  {name} p{position};" for position, name in enumerate(types)),
            f"  DEVICE Element* result() const {{ return p{self.parameters.index(self.result)}; }}",
            f"  DEVICE int destination({_PLACE}) const {{ return {self.destination}; }}",
            *(self.start.members("start") if self.start else ()),
            *self.updated.members("updated", ", Element current"),
            "};",
            files(__package__).joinpath(file).read_text(encoding="utf-8"),
        ]
        start = f"const Problem problem = {{{fields}}}"
        launched = {f"{name}(void* memory, {given})": f"{start}; {call}" for name, call in calls.items()}
        return source_of(constants, definitions, launched)


def read_scatter(func: tirx.PrimFunc, *, in_place: bool = False) -> Scatter | Declined:
    """`in_place` asks for a scatter that only overwrites rows of its result, instead of one that fills it first."""
    if isinstance(found := find_scatter(func), Declined):
        return found
    if in_place != (found.start is None):
        return Declined("fills its result first" if in_place else "updates its result where it lies")
    if in_place and (not found.moves_rows or found.result in {load.source for load in ir.loads(found.updated)}):
        return Declined("does more than overwrite whole rows")
    try:
        start = None if in_place else _formula(found.start, found, _may_load_early(found.start, found))
        updated = _formula(found.updated, found, _may_load_early(found.updated, found))
        destination = _formula(found.destination, found, loads_early=False).value
    except cuda.Unsupported as error:
        return Declined(f"uses {error}, which has no translation to CUDA here")
    sizes = found.updates, found.moves_rows, found.outer not in ir.variables(found.destination)
    return Scatter(list(found.parameters), found.result, *sizes, start, destination, updated, ir.types_in(func))


def _may_load_early(value: Expr, found: ScatterProblem) -> bool:
    """Whether no condition protects a load along the row, as those of a padding or a concatenation do."""
    choices = [*filter(ir.is_branch, ir.find_all(value, Call)), *ir.find_all(value, tirx.Select, tirx.And, tirx.Or)]
    guarded = (load for load in ir.loads(choices) if not load.source.same_as(found.result))
    return not any(found.inner in ir.variables(load) for load in guarded)


def _formula(value: Expr, found: ScatterProblem, loads_early: bool) -> Formula:
    names = {parameter: f"p{position}" for position, parameter in enumerate(found.parameters)}
    names |= {found.outer: "outer", found.step: "step", found.inner: "inner"}
    fields: dict[tuple[str, str], str] = {}

    def element(load: TensorLoad) -> str:
        if load.source.same_as(found.result):
            return "current"
        place = cuda.expression(ir.flat_index(load.source, list(load.indices)), names, element)
        text = f"{names[load.source]}[{place}]"
        if not loads_early or found.inner not in ir.variables(load):
            return text
        return fields.setdefault((cuda.storage_type(ir.dtype_of(load.source)), text), f"loaded.field{len(fields)}")

    text = cuda.expression(value, names, element)
    return Formula(list(fields), text)
