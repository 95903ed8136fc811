"""The function's own epilogue, as CUDA for two neighbouring elements of a row.

Its loads are split from its arithmetic, so that the kernel can start them long before it needs them.
"""

from dataclasses import dataclass
from functools import cached_property

import tvm
import tvm_ffi
from tvm import tirx
from tvm.ir import Call, Expr, Range, TensorLoad, Var

from tunespace.kit import Axis, analyzer_over, coordinates, cuda, ir, largest, size_of
from tunespace_hopper_wgmma.instruction import Wgmma
from tunespace_hopper_wgmma.product import Product


@dataclass(frozen=True)
class Input:
    """A parameter that the epilogue reads."""

    var: Var
    type: str
    is_tensor: bool


@dataclass(frozen=True)
class Fetch:
    """A load that is made ahead of time."""

    input: int
    type: str
    index: str
    is_pair: bool
    """If true, the next column's element follows this one in memory, and one aligned load brings both."""
    by_row: bool
    by_column: bool
    size: int


@dataclass(frozen=True)
class Store:
    """Where a result goes, for a kernel whose threads store their own."""

    index: str
    across: int
    """How many neighbouring columns make one aligned vector: 1, 2 or 4."""
    down: int
    """The same for neighbouring rows."""
    column_step: int
    """How far the second column lies from the first."""
    row_step: int

    @property
    def is_along_m(self) -> bool:
        """Whether the next row lies nearer than the next column, as it does in a result with its channels first."""
        return 0 < largest(self.row_step) < largest(self.column_step)


@dataclass(frozen=True)
class Epilogue:
    inputs: list[Input]
    fetches: list[Fetch]
    value: str
    """The C++ expression. It names `total`, `batch`, `m`, `n`, `in.pI` for input I, and `x.fI.at[side]` for fetch I."""
    value_type: str
    headers: list[str]
    cost: int
    """Roughly how many instructions one element takes."""
    store: Store

    @cached_property
    def streams(self) -> int:
        """How many of the epilogue's inputs are as large as the output."""
        return sum(fetch.by_row and fetch.by_column for fetch in self.fetches)

    def registers(self, columns: int) -> int:
        """The registers that a thread needs to hold the fetches for its two rows of a chunk."""
        return sum(
            -(-fetch.size * 2 // 4 if fetch.is_pair else -(1 + fetch.by_column) * max(1, fetch.size // 4))
            * (1 + fetch.by_row)
            * (columns // 8 if fetch.by_column else 1)
            for fetch in self.fetches
        )


def translate(product: Product, wgmma: Wgmma) -> Epilogue:
    """Translate a product's epilogue to CUDA. Raises Unsupported for an operation that has no translation."""
    batch, m, n = (Var(name, "int32") for name in ("batch", "m", "n"))
    total, gemm = Var("total", "int32" if wgmma.is_integer else "float32"), product.gemm
    roles = {batch: product.batch, m: product.m, n: product.n}
    analyzer = analyzer_over(Axis(var, size_of(axes)) for var, axes in roles.items())
    places = {name: value for var, axes in roles.items() for name, value in coordinates(axes, var).items()}
    values = dict(zip(product.values, ir.substitute_cast(list(product.values.values()), places), strict=True))
    offset = ir.flat_index(gemm.c.buffer, list(gemm.c.indices))
    value, offset = ir.substitute_cast([gemm.epilogue, offset], values | {gemm.total: total})
    out = gemm.c.dtype
    if out in cuda.HEADERS and isinstance(value, tirx.Cast):
        value = value.value.astype("float32")  # storing rounds, and does two elements in one instruction

    names = {variable: variable.name for variable in (batch, m, n, total)}
    scalars = [variable for variable in ir.variables(value) if variable not in names]
    used = dict.fromkeys([*(load.source for load in ir.loads(value)), *scalars])
    inputs = [Input(variable, cuda.storage_type(ir.dtype_of(variable)), ir.is_buffer(variable)) for variable in used]
    numbers = {given.var: i for i, given in enumerate(inputs)}
    for scalar in (given.var for given in inputs if not given.is_tensor):
        names[scalar] = f"{cuda.value_type(ir.dtype_of(scalar))}(in.p{numbers[scalar]})"
    # A load under a condition may be out of bounds where the condition fails, so it stays where it is.
    guarded = ir.loads([list(call.args[1:]) for call in ir.find_all(value, Call) if ir.is_branch(call)])
    fetches: list[Fetch] = []

    def load(element: TensorLoad) -> str:
        index = ir.flat_index(element.source, list(element.indices))
        number = numbers[element.source]
        is_guarded = any(tvm_ffi.structural_equal(element, other) for other in guarded)
        if is_guarded or ir.loads(index) or total in ir.variables(index):
            return f"in.p{number}[{cuda.expression(index, names, load)}]"
        index = analyzer.simplify(index)
        start = analyzer.simplify(index - n)
        residue, free = analyzer.modular_set(start), ir.variables(index)
        even = residue.coeff % 2 == residue.base % 2 == size_of(product.n) % 2 == 0
        is_pair = n in free and n not in ir.variables(start) and even
        size = ir.bytes_of(ir.dtype_of(element))
        fetch = Fetch(
            number, inputs[number].type, cuda.expression(index, names, load), is_pair, m in free, n in free, size
        )
        if fetch not in fetches:
            fetches.append(fetch)
        return f"x.f{fetches.index(fetch)}.at[side]"

    text = cuda.expression(value, names, load, stored_as=out)
    dtypes = {out, *map(ir.dtype_of, [*used, *ir.find_all(value, tirx.Cast, tirx.FloatImm)])}
    headers = sorted({cuda.HEADERS[dtype] for dtype in dtypes if dtype in cuda.HEADERS})
    offset = analyzer.simplify(offset)
    across, down = (_width(offset, var, size_of(axes), analyzer) for var, axes in ((n, product.n), (m, product.m)))
    steps = _first_step(offset, n, analyzer), _first_step(offset, m, analyzer)
    store = Store(cuda.expression(offset, names, load), across, down, *steps)
    cost = cuda.instruction_count(value, stored_as=out)
    return Epilogue(inputs, fetches, text, cuda.value_type(out), headers, cost, store)


def _width(offset: Expr, var: Var, extent: int, analyzer: tvm.sym.Analyzer) -> int:
    """How many values of `var`, starting at a multiple of that many, always make one aligned vector."""
    for width in (4, 2):
        if extent % width == 0:
            group = Var("group", "int32")
            analyzer.bind(group, Range(0, extent // width))
            first, *others = (analyzer.simplify(ir.substitute(offset, {var: group * width + i})) for i in range(width))
            residue, gaps = analyzer.modular_set(first), [ir.constant(analyzer.simplify(x - first)) for x in others]
            if residue.coeff % width == residue.base % width == 0 and gaps == list(range(1, width)):
                return width
    return 1


def _first_step(offset: Expr, var: Var, analyzer: tvm.sym.Analyzer) -> int:
    """How far `offset` moves as `var` goes from 0 to 1."""
    origin = dict.fromkeys(ir.variables(offset), tirx.const(0, "int32"))
    moved = ir.substitute(offset, origin | {var: tirx.const(1, "int32")}) - ir.substitute(offset, origin)
    return abs(ir.constant(analyzer.simplify(moved)) or 0)
