"""The CUDA text of a kernel: the function's own arithmetic, and then the kernel's file."""

from collections.abc import Mapping, Sequence
from functools import cache
from math import prod
from typing import Any

import jinja2
from tvm.ir import Call, Expr, TensorLoad, Var

from tunespace.api import Declined
from tunespace.kit import Axis, QuantizedGemm, analyzer_over, cuda, ir
from tunespace_quantized.decoding import Step
from tunespace_quantized.problem import Problem

_VECTOR = 8  # activations that a thread loads at once


def source_of(problem: Problem, kernel: str, constants: Mapping[str, int | bool], maps: int = 0) -> str:
    """Defines the device function `kernel`. It takes shared memory, the tensor maps, the rows and the parameters."""
    gemm, decoding, weight, parameters = problem.gemm, problem.decoding, problem.gemm.weight, problem.parameters
    names = {parameter: f"tensors.p{position}" for position, parameter in enumerate(parameters)}
    names |= {axis.var: axis.var.name for axis in (gemm.row, gemm.column, gemm.depth, weight.group)}
    names |= {each.total: f"totals[{number}]" for number, each in enumerate(gemm.row_sums)}
    names |= {weight.code: "code", decoding.start: "code", gemm.total: "total"}
    fields = {term: f"term{number}" for number, term in enumerate(decoding.terms)}
    names |= {term: f"{cuda.value_type(ir.dtype_of(term))}(terms.{field})" for term, field in fields.items()}

    def load(element: TensorLoad) -> str:
        return f"{names[element.source]}[{text(ir.flat_index(element.source, list(element.indices)))}]"

    def text(value: Expr, stored_as: str = "float32") -> str:
        return cuda.expression(value, names, load, stored_as=stored_as)

    def along_depth(value: Expr) -> tuple[list[str], str]:
        """The loads of vectors from the depth `first` on, and then the text of `value` at the depth `first + i`."""
        vectors: dict[str, str] = {}
        is_guarded = not _unguarded_loads([value])

        def element(each: TensorLoad) -> str:
            if is_guarded or not _runs_in_vectors(each, gemm):
                return load(each)
            kind = f"Vector<{cuda.storage_type(ir.dtype_of(each))}, {_VECTOR}>"
            name = vectors.setdefault(f"*reinterpret_cast<const {kind}*>(&{load(each)})", f"vector{len(vectors)}")
            return f"{name}.at[i]"

        result = cuda.expression(value, names, element)
        return [f"const auto {name} = {vector};" for vector, name in vectors.items()], result

    def step_text(step: Step) -> str:
        operands = (f"terms.{fields[x]}" if isinstance(x, Var) else f"Element({x!r}f)" for x in step.operands)
        return f"{step.function}(pair, {', '.join(f'twice({operand})' for operand in operands)})"

    output, layout = gemm.output, gemm.output_layout
    _, columns, depth = gemm.extents
    in_pairs = layout is not None and layout[gemm.column] == 1 and ir.bytes_of(output.dtype) <= 8
    in_pairs = layout is not None and in_pairs and all(n % 2 == 0 for n in (columns, layout[gemm.row], layout.offset))
    dtypes = {
        problem.dtype,
        *ir.types_in([*parameters, gemm.activation, gemm.epilogue, weight.value, weight.stored_code]),
    }
    dtypes |= ir.types_in([*decoding.terms.values(), *(each.term for each in gemm.row_sums)])
    sizes = {
        "COLUMNS": columns,
        "DEPTH": depth,
        "BITS": weight.bits,
        "GROUP": gemm.group_size,
        "GRANULE": problem.granule,
    }
    facts = {
        "WEIGHTS_ARE_CONSTANT": weight.is_constant,
        "IS_DEALT": problem.is_dealt,
        "STORES_PAIRS": in_pairs,
        "ROW_SUMS": len(gemm.row_sums),
    }
    term_loads = _unguarded_loads(list(decoding.terms.values()))
    values = {
        "kernel": kernel,
        "maps": maps,
        "problem": problem,
        "constants": {**sizes, **facts, **constants},
        "headers": sorted({cuda.HEADERS[dtype] for dtype in dtypes if dtype in cuda.HEADERS}),
        "cuda": cuda,
        "parameters": [(cuda.storage_type(ir.dtype_of(each)), ir.is_buffer(each)) for each in parameters],
        "codes": names[problem.codes],
        "small_constants": {names[each]: prod(ir.shape_of(each)) for each in problem.small_constants},
        "activation": along_depth(gemm.activation),
        "activations": names[gemm.activation.source] if problem.activation_stride else None,
        "row_terms": [along_depth(each.term) for each in gemm.row_sums],
        "terms": [
            (cuda.storage_type(ir.dtype_of(x)), fields[x], load(term) if isinstance(term, TensorLoad) else text(term))
            for x, term in decoding.terms.items()
        ],
        "term_loads": list(dict.fromkeys(load(each) for each in term_loads if not ir.loads(list(each.indices)))),
        "table": None if decoding.table is None else text(decoding.table),
        "steps": None if decoding.steps is None else list(map(step_text, decoding.steps)),
        "scale": None if decoding.shortcut is None else fields[decoding.shortcut.scale],
        "weight": text(decoding.value) if decoding.steps is None else None,
        "epilogue": text(gemm.epilogue, output.dtype),
        "output": f"{names[output.buffer]} + {text(ir.flat_index(output.buffer, list(output.indices)))}",
    }
    return _templates().get_template("kernel.cu.j2").render(values)


def _unguarded_loads(values: Sequence[Expr]) -> list[TensorLoad]:
    """The loads of some expressions, unless a condition may be what keeps one inside its tensor."""
    return [] if any(map(ir.is_branch, ir.find_all(values, Call))) else ir.loads(values)


def _runs_in_vectors(load: TensorLoad, gemm: QuantizedGemm) -> bool:
    """Whether each eight values of the depth, from a multiple of eight on, give one aligned vector of a tensor."""
    vector, lane = Axis(Var("vector", "int32"), gemm.depth.extent // _VECTOR), Axis(Var("lane", "int32"), _VECTOR)
    offset, analyzer = ir.flat_index(load.source, list(load.indices)), analyzer_over((gemm.row, vector, lane))
    first, own = (ir.substitute([offset], {gemm.depth.var: vector.var * _VECTOR + i})[0] for i in (0, lane.var))
    return all(ir.is_zero(analyzer.simplify(each)) for each in (first % _VECTOR, own - first - lane.var))


def translatable(problem: Problem) -> Problem | Declined:
    """The problem, unless some of its arithmetic cannot be written in CUDA."""
    try:
        source_of(problem, "few_rows", {})
    except cuda.Unsupported as error:
        return Declined(f"it uses {error}, which has no translation to CUDA here")
    return problem


@cache
def _templates() -> jinja2.Environment:
    spacing: dict[str, Any] = dict.fromkeys(("trim_blocks", "lstrip_blocks", "keep_trailing_newline"), True)
    loader = jinja2.PackageLoader("tunespace_quantized", "cuda")
    environment = jinja2.Environment(loader=loader, undefined=jinja2.StrictUndefined, **spacing)
    environment.globals["verbatim"] = lambda name: loader.get_source(environment, name)[0]
    return environment
