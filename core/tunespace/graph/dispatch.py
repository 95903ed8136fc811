"""What stands in a module in place of a TIR function: a call to the kernel for its arguments' sizes."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import NamedTuple

import tvm
from tvm import s_tir, tirx
from tvm.ir import Var

from tunespace.api import Preparation
from tunespace.graph.prepared_weights import Operands, identity_of
from tunespace.graph.ranges import carriers_of, condition_for
from tunespace.graph.shapes import SCALARS_ARE_SIZES, evaluate, symbols_of
from tunespace.kit import ir, largest, smallest

_PREFIX = "__tvm_ffi_"  # TVM adds it to a definition, and not to a call from another module
_OPAQUE_PATTERN = 8  # TVM's kOpaque: FuseOps leaves such a function alone
_SHAPE_FIELD = 2  # of a DLTensor, as `tvm_struct_get` numbers them


class Case(NamedTuple):
    """One of a function's kernels. A last case without sizes takes all those that the others leave."""

    values: Mapping[Var, int]
    """The sizes that the kernel is for. If some are run-time sizes, it takes their variables before all else."""
    symbol: str
    preparations: Sequence[Preparation] = ()


def cover(cases: Sequence[Case], func: tirx.PrimFunc, limits: Mapping[str, tuple[int, int]]) -> bool:
    """Whether one of the cases is for each size that a function can have. `limits` bound the model's dimensions."""
    symbols = symbols_of(func)
    if any(symbol.name not in limits for symbol in symbols):
        return False
    # Whether a case fits changes only at its own ends, so it is enough to try the sizes next to those.
    ends = []
    for symbol in symbols:
        (low, high), sizes = limits[symbol.name], [case.values[symbol] for case in cases]
        ends.append(
            {low, high, *(n for size in sizes for n in (smallest(size) - 1, largest(size) + 1) if low < n < high)}
        )
    conditions = [condition_for(case.values) for case in cases]
    return all(any(evaluate(each, dict(zip(symbols, at, strict=True))) for each in conditions) for at in product(*ends))


def dispatcher(func: tirx.PrimFunc, cases: Sequence[Case], operands: Operands | None = None) -> tirx.PrimFunc:
    """The function that calls the right one of `cases`. `operands` says where it takes their prepared tensors."""
    operands = operands or Operands()
    # TVM would describe a bfloat16 tensor to the kernel as another type, so such a tensor is passed on unopened.
    passed = [
        Var(each.name, "handle") if ir.is_buffer(each) and each.dtype == "bfloat16" else each for each in func.params
    ]
    prepared = {identity_of(each): Var("prepared", "handle") for each in (*operands.replacing, *operands.added)}
    for each in operands.replacing:
        passed[each.position] = prepared[identity_of(each)]

    def call(case: Case) -> tirx.Stmt:
        instead = {each.position: prepared[identity_of(each)] for each in case.preparations}
        arguments = (instead.get(position, each) for position, each in enumerate(passed) if each not in case.values)
        sizes = (symbol.astype("int32") for symbol in carriers_of(case.values).values())
        return tirx.Evaluate(tirx.call_cpacked(_PREFIX + case.symbol, *sizes, *arguments))

    body = call(cases[-1])
    if cases[-1].values:
        kind, message = map(tvm.ir.StringImm, ("ValueError", "the library has no kernel for these sizes"))
        # TVM's Python names these arguments in the wrong order.
        body = tirx.SeqStmt([tirx.AssertStmt(condition_for(cases[-1].values), kind, [message]), body])
    for case in reversed(cases[:-1]):
        body = tirx.IfThenElse(condition_for(case.values), call(case), body)
    if func.attrs.get(SCALARS_ARE_SIZES):  # a GPU refuses to launch no threads
        body = tirx.IfThenElse(ir.all_of([size > 0 for size in func.params[-1].shape]), body, None)
    body = tirx.SeqStmt([*reads, body]) if (reads := list(_hidden_dimensions(func, passed))) else body
    root = s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], "root", body))  # Relax's analyses expect one
    added = [prepared[identity_of(each)] for each in operands.added]
    parameters = [*passed[: operands.inputs], *added, *passed[operands.inputs :]]
    stub = tirx.PrimFunc(parameters, root, func.ret_type, attrs=func.attrs)
    return stub.with_attrs({"tirx.is_scheduled": True, "op_pattern": _OPAQUE_PATTERN})


def relay(func: tirx.PrimFunc, case: Case, name: str) -> tirx.PrimFunc:
    """A function called `name` that only hands its arguments on to the kernel of `case`.

    TVM declares a kernel anew for each call of it, and LLVM renames all but the first declaration in a module. So each
    further call goes through a relay, which is a module of its own.
    """
    values, symbol, _ = case
    passed = [Var("size", "int32") for _ in carriers_of(values)]
    passed += [Var(each.name, "handle") if ir.is_buffer(each) else each for each in func.params if each not in values]
    return tirx.PrimFunc(passed, tirx.Evaluate(tirx.call_cpacked(_PREFIX + symbol, *passed))).with_attr(
        "global_symbol", name
    )


def _hidden_dimensions(func: tirx.PrimFunc, passed: Sequence[Var]) -> Iterator[tirx.Stmt]:
    """Read each dimension that only the tensors that are passed unopened have."""
    visible = {size for each in passed for size in (each.shape if ir.is_buffer(each) else [each])}
    for parameter, handle in zip(func.params, passed, strict=True):
        for axis, size in enumerate(() if parameter.same_as(handle) else parameter.shape):
            if isinstance(size, Var) and size not in visible:
                visible.add(size)
                shape = tirx.decl_buffer([len(parameter.shape)], "int64", "shape", layout=None)
                yield tirx.DeclBuffer(shape, data=tirx.tvm_struct_get(handle, 0, _SHAPE_FIELD, shape.data.ty))
                yield tirx.Bind(size, tirx.BufferLoad(shape, [axis]).astype(ir.dtype_of(size)))
