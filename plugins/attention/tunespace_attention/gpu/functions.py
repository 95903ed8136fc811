"""The function's own score, mask, result and addresses, as the CUDA text that `problem.cuh.j2` needs."""

from dataclasses import dataclass

from tvm import tirx
from tvm.ir import Expr, TensorLoad, Var

from tunespace.kit import Axes, cuda, ir, place_values
from tunespace_attention.expressions import HALVES, are_equal, from_the_top, mentions, offset_of
from tunespace_attention.gpu.score import ScoreChange
from tunespace_attention.problem import Attention, Tensor


@dataclass(frozen=True)
class Input:
    parameter: Var
    name: str

    @property
    def is_tensor(self) -> bool:
        return ir.is_buffer(self.parameter)

    @property
    def type(self) -> str:
        dtype = ir.dtype_of(self.parameter)
        return f"const {cuda.storage_type(dtype)}*" if self.is_tensor else cuda.value_type(dtype)


class Functions:
    """Translates everything at once, and raises `cuda.Unsupported` for what it cannot."""

    def __init__(self, problem: Attention) -> None:
        self._problem, mask = problem, problem.mask
        self.expressions = [
            x
            for x in (problem.q.value, problem.score, mask.first, mask.end, mask.keys, problem.result)
            if x is not None
        ]
        used = {*ir.variables(self.expressions), *(load.source for load in ir.loads(self.expressions))}
        self.inputs = [Input(var, f"input{n}") for n, var in enumerate(problem.parameters) if var in used]
        self._names = {each.parameter: f"in.{each.name}" for each in self.inputs}
        self._names |= _coordinates(problem.batch, "at.batch") | _coordinates(problem.heads, "at.head")
        self._names |= {problem.position.var: "at.position", problem.key.var: "key", problem.column.var: "column"}
        self._names |= {problem.depth.var: "depth"}
        self._names |= {problem.product: "product", problem.average: "average", problem.total: "total"}

        tensors = {"q": problem.q, "k": problem.k, "v": problem.v, "out": problem.out}
        self.offsets = {name: self._offset(tensor) for name, tensor in tensors.items()}
        result, self.empty_is_zero = _unguarded(problem)
        is_rounded_last = isinstance(result, tirx.Cast) and ir.dtype_of(result.value) == "float32"
        result = result.value if is_rounded_last and problem.out.dtype in HALVES else result
        self.first, self.end, self.result = map(self._text, (mask.first, mask.end, result))
        self.query = None if problem.q.value is None else self._text(problem.q.value)
        self.is_seen = "true" if mask.keys is None else self._text(mask.keys)
        self.has_first = mask.keys is not None or ir.constant(mask.first) != 0
        self.has_end = ir.constant(mask.end) != problem.key.extent
        self.score = ScoreChange(problem, self._names, self._text)

    def _offset(self, tensor: Tensor) -> str:
        axes = (*self._problem.batch, *self._problem.heads, self._problem.position)
        terms = [f"{self._names[axis.var]} * {tensor.layout[axis]}" for axis in axes if tensor.layout[axis]]
        return " + ".join([str(tensor.layout.offset), *terms])

    def _text(self, expression: Expr) -> str:
        text = cuda.expression(expression, self._names, self._element)
        for dtype in HALVES:  # CUDA's own conversions would compete with the exponentials for one unit
            text = text.replace(f"float({cuda.storage_type(dtype)}(", f"(rounded_to_{dtype}(")
        return text

    def _element(self, load: TensorLoad) -> str:
        return f"in_global({self._names[load.source]})[{self._text(offset_of(load, self._problem.axes))}]"


def _unguarded(problem: Attention) -> tuple[Expr, bool]:
    """The result, and whether `average` has to be 0 in a row without keys. Testing a row is cheaper than an element."""
    zero, stand_in = tirx.const(0, "float32"), Var("guarded", "float32")
    guarded = tirx.Select(tirx.EQ(problem.total, zero), zero, problem.average)
    result = from_the_top(problem.result, lambda node: stand_in if are_equal(node, guarded) else None)
    if mentions(result, problem.average):
        return problem.result, False
    return ir.substitute([result], {stand_in: problem.average})[0], True


def _coordinates(axes: Axes, index: str) -> dict[Var, str]:
    """The text of each axis's value, from the one index that runs over them all."""
    places = zip(axes, place_values([axis.extent for axis in axes]), strict=True)
    return {axis.var: f"int(unsigned({index}) / {step} % {axis.extent})" for axis, step in places}
